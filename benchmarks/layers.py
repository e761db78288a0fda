"""The fused and grouped layers, forward and backward, against PyTorch in bfloat16.

Give `norm`, `mlp`, `grouped` or `memory` to run one table, and short recipe names to run only those.
"""

import functools
import sys
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from timing import Work, label, race, report
from torch import nn

import nybble.pytorch as te
from nybble.recipe import RECIPES

BF16 = {"params_dtype": torch.bfloat16, "device": "cpu"}
Shape = tuple[int, ...]
GROUPS: list[Shape] = [(32, 16384, 512, 1024), (32, 8192, 768, 768), (32, 4096, 1024, 1024), (32, 256, 64, 64)]


def step(layer: nn.Module, x: torch.Tensor, recipe: str | None, *arguments: object) -> Work:
    context = te.autocast(recipe is not None, recipe=RECIPES[recipe]() if recipe else None)
    tensors = [x.requires_grad_(), *layer.parameters()]
    gradient = functools.cache(lambda shape: x.new_empty(shape).normal_())

    def run() -> None:
        for tensor in tensors:
            tensor.grad = None
        with context:
            y = layer(x, *arguments)
        y.backward(gradient(y.shape))

    return run


class SwiGLU(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


def norm_linear(hidden: int, outputs: int) -> tuple[nn.Module, nn.Module]:
    return nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, outputs)), te.LayerNormLinear(hidden, outputs, **BF16)


def mlp(hidden: int, ffn: int) -> tuple[nn.Module, nn.Module]:
    """GPT's where `ffn` is four times `hidden`, and else Llama's."""
    if ffn == 4 * hidden:
        layers = nn.LayerNorm(hidden), nn.Linear(hidden, ffn), nn.GELU("tanh"), nn.Linear(ffn, hidden)
        return nn.Sequential(*layers), te.LayerNormMLP(hidden, ffn, **BF16)
    plain = nn.Sequential(
        nn.RMSNorm(hidden), nn.Linear(hidden, 2 * ffn, False), SwiGLU(), nn.Linear(ffn, hidden, False)
    )
    return plain, te.LayerNormMLP(hidden, ffn, bias=False, normalization="RMSNorm", activation="swiglu", **BF16)


def fused_table(
    title: str, make: Callable[[int, int], tuple[nn.Module, nn.Module]], shapes: list[Shape], recipes: Sequence[str]
) -> None:
    results = []
    for tokens, hidden, width in shapes:
        x, (plain, fused) = torch.randn(tokens, hidden).bfloat16(), make(hidden, width)
        contenders = {"PyTorch": step(plain.bfloat16(), x, None), "unquantized": step(fused, x, None)}
        results.append(race(contenders | {name: step(fused, x, name) for name in recipes}, seconds=0.3, rounds=5))
    rows = [[name, *(f"{t['PyTorch'] / t[name]:.2f}x ({t[name] * 1e3:.3g})" for t in results)] for name in results[0]]
    report(f"{title}: speed over PyTorch's in bfloat16 (ms)", ["", *map(label, shapes)], rows)


def uneven(tokens: int, experts: int) -> list[int]:
    """The busiest expert gets some four times the mean."""
    generator = torch.Generator().manual_seed(0)
    shares = torch.randn(experts, generator=generator).mul(0.8).exp()
    return torch.multinomial(shares, tokens, True, generator=generator).bincount(minlength=experts).tolist()


def weight_traffic(elements: int, recipe: str | None) -> Work:
    """Moves the fewest bytes that a step can: the weights in and their codes out, then those in and a gradient out."""
    weights, gradient = torch.ones(2, elements, dtype=torch.int16)
    if recipe is None:
        return lambda: torch.add(weights, weights.max(), out=gradient)
    if "fp4" in recipe:
        weights, gradient = weights.view(torch.int32), gradient.view(torch.int32)
    codes = torch.empty_like(weights, dtype=torch.int8)
    return lambda: gradient.copy_(codes.copy_(weights))


def grouped_table(shapes: list[Shape], recipes: Sequence[str]) -> None:
    cells: dict[str, list[str]] = {}
    for experts, tokens, inputs, outputs in shapes:
        x, m_splits = torch.randn(tokens, inputs).bfloat16(), uneven(tokens, experts)
        dense = te.Linear(inputs, outputs, bias=False, **BF16)
        grouped = te.GroupedLinear(experts, inputs, outputs, bias=False, **BF16)
        for name in [None, *recipes]:
            contenders = {"dense": step(dense, x, name), "grouped": step(grouped, x, name, m_splits)}
            t = race(contenders | {"traffic": weight_traffic(experts * inputs * outputs, name)}, 0.2, rounds=3)
            bound = t["dense"] / (t["dense"] + t["traffic"])
            cells.setdefault(name or "unquantized", []).append(f"{t['dense'] / t['grouped']:.2f}x ({bound:.2f}x)")
    report(
        "GroupedLinear, experts x tokens x in x out: speed over a dense layer's under the same recipe "
        "(that layer's, if it also had to move the experts' weights)",
        ["", *map(label, shapes)],
        [[name, *row] for name, row in cells.items()],
    )


def kept_bytes(layer: nn.Module, x: torch.Tensor, recipe: str | None) -> int:
    """What the backward pass needs besides the parameters."""
    kept = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor),
        te.autocast(recipe is not None, recipe=RECIPES[recipe]() if recipe else None),
    ):
        layer(x.requires_grad_())
    for parameter in layer.parameters():
        kept.pop(parameter.data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in kept.values())


def memory_table(shapes: list[Shape], recipes: Sequence[str]) -> None:
    rows = [[name] for name in recipes]
    for tokens, hidden, ffn in shapes:
        x, (plain, fused) = torch.randn(tokens, hidden).bfloat16(), mlp(hidden, ffn)
        baseline = kept_bytes(plain.bfloat16(), x, None)
        for row in rows:
            row.append(f"{kept_bytes(fused, x, row[0]) / baseline:.2f}x")
    report("LayerNormMLP: memory kept for backward, over PyTorch's", ["", *map(label, shapes)], rows)


def main() -> None:
    recipes = [name for name in sys.argv[1:] if name in RECIPES] or list(RECIPES)
    mlps: list[Shape] = [(2048, 768, 3072), (1999, 1000, 2700), (4, 32, 128)]
    tables: dict[str, Callable[[], None]] = {
        "norm": lambda: fused_table(
            "LayerNormLinear, tokens x in x out",
            norm_linear,
            [(2048, 1024, 3072), (1999, 1000, 500), (4, 32, 32)],
            recipes,
        ),
        "mlp": lambda: fused_table("LayerNormMLP, tokens x hidden x ffn", mlp, mlps, recipes),
        "grouped": lambda: grouped_table(GROUPS, recipes),
        "memory": lambda: memory_table(mlps[:2], recipes),
    }
    for name in [name for name in sys.argv[1:] if name not in RECIPES] or tables:
        tables[name]()


if __name__ == "__main__":
    main()
