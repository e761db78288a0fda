"""Expert routing, the optimizer and the loss, each against PyTorch's fastest eager form.

python benchmarks/training.py [permute] [router] [adam] [loss]
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from timing import Work, label, race, report

import nybble.pytorch as te

Tensor = torch.Tensor
BF16 = torch.bfloat16


def with_backward(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Work:
    gradient = functools.cache(lambda shape, dtype: torch.randn(shape, dtype=dtype))

    def run() -> object:
        y = forward()
        return torch.autograd.grad(y, inputs, gradient(y.shape, y.dtype))

    return run


def round_trips(x: Tensor, experts: int, k: int, map_type: str) -> dict[str, tuple[Callable[..., Any], ...]]:
    """Ours and the plain way: a permutation, the function that undoes its result, and both with backward."""
    tokens = len(x.requires_grad_())
    scores = torch.rand(tokens, experts)
    top, index = scores.topk(k)
    mask = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, index, True)
    routing_map, probs = (mask, scores) if map_type == "mask" else (index, top)
    probs.requires_grad_()

    def our_permute() -> tuple[Tensor, Tensor]:
        return te.moe_permute(x, routing_map, tokens * k, map_type=map_type)

    def plain_permute() -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if map_type == "mask":
            slot, token = mask.T.nonzero(as_tuple=True)
        else:
            order = index.flatten().argsort(stable=True)
            token, slot = order // k, order % k
        return x.index_select(0, token), (token, slot)

    def our_unpermute(rows: Tensor, row_id_map: Tensor) -> Tensor:
        return te.moe_unpermute(rows, row_id_map, probs, map_type=map_type)

    def plain_unpermute(rows: Tensor, links: tuple[Tensor, Tensor]) -> Tensor:
        return torch.zeros_like(x).index_add_(0, links[0], rows * probs[links].to(x.dtype)[:, None])

    def with_both(there: Callable[..., Any], back: Callable[..., Tensor]) -> tuple[Callable[..., Any], ...]:
        return there, back, with_backward(lambda: back(*there()), [x, probs])

    return {"": with_both(our_permute, our_unpermute), "plain ": with_both(plain_permute, plain_unpermute)}


def permute_row(tokens: int, hidden: int, experts: int, k: int, map_type: str) -> list[str]:
    x = torch.randn(tokens, hidden, dtype=BF16)
    contenders: dict[str, Work] = {"copy": functools.partial(x.repeat(k, 1).copy_, x.repeat(k, 1))}
    for whose, (there, back, both) in round_trips(x, experts, k, map_type).items():
        works = {"permute": there, "unpermute": functools.partial(back, *there()), "both": both}
        contenders |= {whose + name: work for name, work in works.items()}
    times = race(contenders, seconds=0.1, rounds=3)
    return [
        f"{label((tokens, hidden))}, {k} of {experts}, {map_type}",
        *(
            f"{times[name] * 1e6:.0f} us, {times['plain ' + name] / times[name]:.1f}x"
            for name in ("permute", "unpermute", "both")
        ),
        ", ".join(f"{times['copy'] / times[name]:.2f}x" for name in ("permute", "unpermute")),
    ]


def permute() -> None:
    sizes = [(16, 1024, 8, 2), (512, 1024, 8, 2), (2048, 1024, 32, 4), (2000, 2880, 128, 8)]
    report(
        "bfloat16 permutation: time, and speed against index_select and index_add",
        ["Tokens x hidden", "Permute", "Unpermute", "Both, with backward", "Each against a copy of the rows"],
        (permute_row(*size, map_type) for size in sizes for map_type in ("mask", "index")),
    )


def routings(logits: Tensor, k: int, score_function: str) -> dict[str, Work]:
    """With backward. The plain form is Megatron's, with no checks."""
    logits = logits.detach().requires_grad_()

    def ours() -> Tensor:
        return te.router.fused_topk_with_score_function(logits, k, False, None, None, None, score_function, None)[0]

    def plain() -> Tensor:
        is_softmax = score_function == "softmax"
        top, chosen = (logits if is_softmax else logits.float().sigmoid()).topk(k, sorted=False)
        weights = top.softmax(-1, torch.float32) if is_softmax else top / (top.sum(-1, keepdim=True) + 1e-20)
        torch.zeros_like(logits, dtype=torch.bool).scatter_(-1, chosen, True)
        return torch.zeros_like(logits).scatter(-1, chosen, weights.to(logits.dtype))

    return {"ours": with_backward(ours, [logits]), "plain": with_backward(plain, [logits])}


def router_row(tokens: int, experts: int, k: int) -> list[str]:
    logits = torch.randn(tokens, experts, dtype=BF16)
    results = (race(routings(logits, k, name), seconds=0.1, rounds=5) for name in ("softmax", "sigmoid"))
    return [
        f"{tokens}, {k} of {experts}",
        *(f"{t['ours'] * 1e6:.0f} us, {t['plain'] / t['ours']:.1f}x" for t in results),
    ]


def router() -> None:
    report(
        "Router, with backward, against topk and scatter",
        ["Tokens", "Softmax", "Sigmoid"],
        (router_row(*size) for size in [(16, 8, 2), (2048, 32, 4), (4096, 256, 8)]),
    )


def optimizer_step(gradients: Sequence[Tensor], kind: Callable[..., torch.optim.Optimizer], **options: object) -> Work:
    parameters = [torch.nn.Parameter(torch.ones_like(gradient)) for gradient in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(gradient)
    return kind(parameters, weight_decay=0.01, **options).step


def adam_row(count: int, size: int, dtype: torch.dtype) -> list[str]:
    step_of = functools.partial(optimizer_step, [torch.randn(size, dtype=dtype)] * count)
    contenders = {
        "torch": step_of(torch.optim.AdamW, fused=True),
        "same": step_of(te.optimizers.FusedAdam, exp_avg_dtype=dtype, exp_avg_sq_dtype=dtype),
    }
    if dtype != torch.float32:
        contenders["wide"] = step_of(te.optimizers.FusedAdam)
        contenders["master"] = step_of(te.optimizers.FusedAdam, master_weights=True)
    times = race(contenders, seconds=0.2, rounds=5)
    ratios = (f"{times['torch'] / times[name]:.2f}x" if name in times else "" for name in ("same", "wide", "master"))
    return [f"{count} x {size}", str(dtype).removeprefix("torch."), f"{times['torch'] * 1e3:.2f}", *ratios]


def adam() -> None:
    sizes = [(500, 64), (300, 4096), (100, 65536), (4, 2**22)]
    report(
        "FusedAdam's speed against torch.optim.AdamW(fused=True), whose state has the parameters' type",
        ["Tensors x elements", "Type", "PyTorch, ms", "The same state", "float32 state", "And master weights"],
        (adam_row(*size, dtype) for dtype in (torch.float32, BF16) for size in sizes),
    )


def losses(logits: Tensor) -> dict[str, Work]:
    """For logits of [tokens, classes]."""
    flat, batched = logits.detach().requires_grad_(), logits.detach()[None].requires_grad_()
    target = torch.randint(logits.shape[1], (1, len(logits)))
    ours = functools.partial(te.parallel_cross_entropy, batched, target, reduce_loss=True)
    plain = functools.partial(F.cross_entropy, flat, target[0])
    forward = {"forward": ours, "plain forward": plain}
    return forward | {"both": with_backward(ours, [batched]), "plain both": with_backward(plain, [flat])}


def loss_row(tokens: int, classes: int, dtype: torch.dtype) -> list[str]:
    times = race(losses(torch.randn(tokens, classes, dtype=dtype)), 0.15, rounds=3)
    results = (
        f"{times[name] * 1e3:.3f} ms, {times['plain ' + name] / times[name]:.1f}x" for name in ("forward", "both")
    )
    return [label((tokens, classes)), str(dtype).removeprefix("torch."), *results]


def loss_rows() -> Iterator[list[str]]:
    for size in [(64, 1000), (4096, 256), (64, 32000), (512, 50257)]:
        for dtype in (torch.float32, BF16):
            yield loss_row(*size, dtype)


def loss() -> None:
    columns = ["Tokens x classes", "Type", "Forward", "With backward"]
    report("Mean cross entropy: time, and speed against F.cross_entropy", columns, loss_rows())


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (permute, router, adam, loss)}
    for chosen in sys.argv[1:] or jobs:
        jobs[chosen]()
