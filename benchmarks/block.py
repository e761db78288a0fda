"""`te.TransformerLayer` against the same GPT block in plain bfloat16 PyTorch: training, memory and decoding."""

import argparse
import contextlib
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import Work, label, race, report
from torch import Tensor, nn

import nybble.pytorch as te
from nybble.recipe import RECIPES

BASELINE = "PyTorch"
HEAD_SIZE = {"cpu": 64, "cuda": 128}
Forward = Callable[[Tensor], Tensor]


class PlainBlock(nn.Module):
    """At its best: one QKV weight, batch first, and views all the way into the attention kernel."""

    def __init__(self, hidden: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.norm1, self.qkv, self.proj = nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU("tanh"), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, x: Tensor, cache: Tensor | None = None) -> Tensor:
        q, k, v = (t.transpose(1, 2) for t in self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).unbind(2))
        if cache is not None:  # [2, batch, heads, tokens, channels], whose last token is this one
            cache[0, :, :, -1:], cache[1, :, :, -1:] = k, v
            k, v = cache
        context = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout, is_causal=cache is None)
        x = x + F.dropout(self.proj(context.transpose(1, 2).flatten(2)), self.dropout)
        return x + F.dropout(self.mlp(x), self.dropout)


class Blocks:
    def __init__(self, hidden: int, options: argparse.Namespace) -> None:
        self.hidden, self.options = hidden, options
        self.heads = max(hidden // HEAD_SIZE[options.device], 1)
        self.like = {"dtype": torch.bfloat16, "device": options.device}
        self.plain = PlainBlock(hidden, self.heads, options.dropout).to(**self.like)

    def layer(self, mask_type: str = "causal") -> te.TransformerLayer:
        return te.TransformerLayer(
            self.hidden,
            4 * self.hidden,
            self.heads,
            hidden_dropout=self.options.dropout,
            attention_dropout=self.options.dropout,
            self_attn_mask_type=mask_type,
            params_dtype=torch.bfloat16,
            fuse_qkv_params=not self.options.split_qkv,
            device=self.options.device,
            attn_input_format="bshd",
        )

    def contexts(self) -> dict[str, contextlib.AbstractContextManager[object]]:
        chosen = {name: te.autocast(recipe=RECIPES[name]()) for name in self.options.recipes}
        return {"unquantized": contextlib.nullcontext()} | chosen

    def trainable(self, with_compiled: bool) -> dict[str, tuple[nn.Module, Forward]]:
        found = {BASELINE: (self.plain, self.plain)}
        if with_compiled:
            found["PyTorch, compiled"] = self.plain, torch.compile(self.plain, dynamic=False)
        for name, context in self.contexts().items():
            layer = self.layer()
            found[name] = layer, functools.partial(within, context, layer)
        return found


def within(
    context: contextlib.AbstractContextManager[object], layer: nn.Module, x: Tensor, **options: object
) -> Tensor:
    with context:
        return layer(x, **options)


def speeds(contenders: dict[str, Work], device: str, seconds: float) -> dict[str, str]:
    calls = 10 if device == "cuda" else 1  # enough that the queue hides the host's time

    def finished(work: Work) -> None:
        for _ in range(calls):
            work()
        torch.get_device_module(device).synchronize()

    times = race({name: functools.partial(finished, work) for name, work in contenders.items()}, seconds, rounds=5)
    return {name: f"{times[BASELINE] / time:.2f}x ({time / calls * 1e3:.3g})" for name, time in times.items()}


def training(blocks: Blocks, batch: int, tokens: int) -> dict[str, str]:
    x, grad = (torch.randn(batch, tokens, blocks.hidden, **blocks.like) for _ in range(2))
    x.requires_grad_()

    def step(forward: Forward, inputs: list[Tensor]) -> None:
        torch.autograd.grad(forward(x), inputs, grad)

    models = blocks.trainable(blocks.options.compile).items()
    work = {name: functools.partial(step, forward, [x, *model.parameters()]) for name, (model, forward) in models}
    return speeds(work, blocks.options.device, seconds=0.2)


def kept_bytes(forward: Forward, x: Tensor) -> int:
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(x)
    return sum(storages.values())


def activations(blocks: Blocks) -> dict[str, str]:
    """What one more sequence adds to the memory kept for the backward pass, which leaves the weights out."""
    one, two = (torch.randn(batch, 256, blocks.hidden, **blocks.like, requires_grad=True) for batch in (1, 2))
    kept = {name: kept_bytes(f, two) - kept_bytes(f, one) for name, (_, f) in blocks.trainable(False).items()}
    return {name: f"{size / kept[BASELINE]:.3f}x" for name, size in kept.items()}


@torch.inference_mode()
def decoding_steps(blocks: Blocks, batch: int, cached: int) -> dict[str, Work]:
    """The same step over and over: each call writes its token to the same place in the cache."""
    channels = blocks.hidden // blocks.heads
    x = torch.randn(batch, 1, blocks.hidden, **blocks.like)
    plain_cache = torch.randn(2, batch, blocks.heads, cached + 1, channels, **blocks.like)
    work: dict[str, Work] = {BASELINE: functools.partial(blocks.plain, x, plain_cache)}
    for name, context in blocks.contexts().items():
        with torch.inference_mode(False):
            layer = blocks.layer("padding_causal")
        cache = te.InferenceParams(batch, cached + 1, blocks.heads, channels, **blocks.like)
        for count in (cached, 1):
            cache.pre_step(dict.fromkeys(range(batch), count))
        work[name] = functools.partial(within, context, layer, x, inference_params=cache, is_first_microbatch=False)
        within(context, layer, x, inference_params=cache, is_first_microbatch=True)  # keeps the quantized weights
    return work


@torch.inference_mode()
def decoding(blocks: Blocks, batch: int, cached: int) -> dict[str, str]:
    return speeds(decoding_steps(blocks, batch, cached), blocks.options.device, seconds=0.2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=HEAD_SIZE, default="cpu")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--parts", nargs="+", choices=["long", "short", "small", "memory", "decoding"])
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True, help="time a compiled peer")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--split-qkv", action="store_true", help="three weights, as TransformerLayer has by default")
    options = parser.parse_args()
    hidden = 4096 if options.device == "cuda" else 1024
    blocks, small = Blocks(hidden, options), Blocks(128, options)

    parts = {
        "long": {label((1, 2048, hidden)): lambda: training(blocks, 1, 2048)},
        "short": {label((4, 512, hidden)): lambda: training(blocks, 4, 512)},
        "small": {label((2, 32, 128)): lambda: training(small, 2, 32)},
        "memory": {"activations kept": lambda: activations(blocks)},
        "decoding": {f"decode {n} after 1024": functools.partial(decoding, blocks, n, 1024) for n in (1, 8)},
    }
    results = {title: measure() for part in options.parts or parts for title, measure in parts[part].items()}
    names = dict.fromkeys(name for result in results.values() for name in result)
    report(
        "A block's training step, batch x tokens x hidden, and decoding: speed over PyTorch's in bfloat16 (ms)",
        ["", *results],
        [[name, *(result.get(name, "") for result in results.values())] for name in names],
    )


if __name__ == "__main__":
    main()
