"""Expert routing, the optimizer and the loss, each against PyTorch's fastest eager form.

python benchmarks/training.py [permute] [adam] [loss]
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from timing import Work, label, race, report

import nybble.pytorch as te

Tensor = torch.Tensor
BF16 = torch.bfloat16


def with_backward(forward: Callable[[], Tensor], inputs: Sequence[Tensor]) -> Work:
    grad = torch.randn_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs, grad)


def permute_row(tokens: int, hidden: int, experts: int, k: int, map_type: str) -> list[str]:
    x = torch.randn(tokens, hidden, dtype=BF16, requires_grad=True)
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
        return torch.zeros_like(x).index_add_(0, links[0], rows * probs[links].to(BF16)[:, None])

    (rows, row_id_map), (_, links) = our_permute(), plain_permute()
    copied = torch.empty_like(rows)
    times = race(
        {
            "copy": functools.partial(copied.copy_, rows.detach()),
            "permute": our_permute,
            "plain permute": plain_permute,
            "unpermute": lambda: our_unpermute(rows, row_id_map),
            "plain unpermute": lambda: plain_unpermute(rows, links),
            "both": with_backward(lambda: our_unpermute(*our_permute()), [x, probs]),
            "plain both": with_backward(lambda: plain_unpermute(*plain_permute()), [x, probs]),
        },
        seconds=0.1,
        rounds=3,
    )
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


def adam_row(count: int, size: int, dtype: torch.dtype) -> list[str]:
    def step_of(kind: Callable[..., torch.optim.Optimizer], **options: object) -> Work:
        parameters = [torch.nn.Parameter(torch.ones(size, dtype=dtype)) for _ in range(count)]
        for parameter in parameters:
            parameter.grad = gradient.clone()
        return kind(parameters, weight_decay=0.01, **options).step

    gradient = torch.randn(size, dtype=dtype)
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


def loss_row(tokens: int, classes: int, dtype: torch.dtype) -> list[str]:
    logits = torch.randn(1, tokens, classes, dtype=dtype, requires_grad=True)
    flat, target = logits.detach()[0].requires_grad_(), torch.randint(classes, (1, tokens))
    ours = functools.partial(te.parallel_cross_entropy, logits, target, reduce_loss=True)
    plain = functools.partial(F.cross_entropy, flat, target[0])
    contenders = {"forward": ours, "plain forward": plain}
    times = race(
        contenders | {"both": with_backward(ours, [logits]), "plain both": with_backward(plain, [flat])}, 0.15, rounds=3
    )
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
    jobs = {job.__name__: job for job in (permute, adam, loss)}
    for chosen in sys.argv[1:] or jobs:
        jobs[chosen]()
