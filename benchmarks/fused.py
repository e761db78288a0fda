"""Norms and activations with quantization on bfloat16, against a copy of the same bytes and the unfused pair."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timing import Work, keep_freed_memory, label, race, report

import nybble
from nybble import fused

Tensor = torch.Tensor
aten = torch.ops.aten

SHAPES = [(8192, 4096), (4099, 2750), (2048, 1024), (16, 4096)]
POOL_BYTES = 256 << 20
IN_CACHE = 1 << 20
REQUESTS = {
    "mxfp8": fused.Request("mxfp8"),
    "mxfp4": fused.Request("mxfp4"),
    "fp8": fused.Request("fp8"),
    "nvfp4": fused.Request("nvfp4"),
    "mxfp4 both ways": fused.Request("mxfp4", "mxfp4"),
    "plain": fused.Request(),
}


@dataclasses.dataclass
class Operation:
    """`widths` are those of its inputs, over that of its result. A backward pass also takes a bias gradient."""

    widths: tuple[float, ...]
    ours: Callable[..., object]
    pytorch: Callable[..., Tensor]
    row_sum: bool = False


def swiglu(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a).mul_(b)


def swiglu_backward(grad: Tensor, x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([aten.silu_backward(grad * b, a), F.silu(a).mul_(grad)], -1)


def operations(cols: int) -> dict[str, Operation]:
    weight, bias = torch.randn(2, cols, dtype=torch.bfloat16)
    return {
        "layer_norm": Operation(
            (1,), lambda x, r: fused.norm(x, weight, bias, r), lambda x: F.layer_norm(x, [cols], weight, bias)
        ),
        "rms_norm": Operation(
            (1,), lambda x, r: fused.norm(x, weight, None, r, kind="rms"), lambda x: F.rms_norm(x, [cols], weight)
        ),
        "gelu": Operation(
            (1,), lambda x, r: fused.activation(x, "gelu_tanh", r), lambda x: F.gelu(x, approximate="tanh")
        ),
        "swiglu": Operation((2,), lambda x, r: fused.activation(x, "silu", r, gated=True), swiglu),
        "gelu_backward": Operation(
            (1, 1),
            lambda g, x, r: fused.activation_backward(g, x, "gelu_tanh", r),
            lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
            row_sum=True,
        ),
        "swiglu_backward": Operation(
            (0.5, 1),
            lambda g, x, r: fused.activation_backward(g, x, "silu", r, gated=True),
            swiglu_backward,
            row_sum=True,
        ),
        "bias_gradient": Operation((1,), fused.quantize, lambda x: x, row_sum=True),
    }


class Pool:
    """Inputs that have been out of use the longest, unless they are small enough to be in cache in a model too."""

    def __init__(self, rows: int, cols: int) -> None:
        self.rows, self.cols = rows, cols
        count = 2 * rows * cols
        first = torch.randn(min(count, 1 << 20), dtype=torch.bfloat16)
        copies = 1 if count < IN_CACHE else POOL_BYTES // (2 * count) + 1
        self.buffers = [first.repeat(count // len(first) + 1) for _ in range(copies)]

    def work(self, widths: tuple[float, ...], function: Callable[..., object], *more: object) -> Work:
        sizes = [int(self.rows * self.cols * width) for width in widths]
        inputs = [[part.view(self.rows, -1) for part in b[: sum(sizes)].split(sizes)] for b in self.buffers]
        cycle = itertools.cycle(inputs)
        return lambda: function(*next(cycle), *more)


def unfused(operation: Operation, request: fused.Request) -> Callable[..., object]:
    def run(*inputs: Tensor) -> object:
        y = operation.pytorch(*inputs)
        total = y.sum(0) if operation.row_sum else None
        if request.rowwise is None:
            return y, total
        return (nybble.quantize_both if request.columnwise else nybble.quantize)(y, request.rowwise), total

    return run


def compare(pool: Pool, operation: Operation, seconds: float) -> list[str]:
    """The copy reads the inputs and writes a byte for each element of the result, as in the quantizer's benchmark."""
    out = torch.empty(pool.rows, pool.cols, dtype=torch.uint8)
    works = {
        "copy": pool.work((1,), lambda x: out.copy_(x.view(torch.int16))),
        "read": pool.work((1,), lambda x: x.view(torch.int16).max()),
    }
    for name, request in REQUESTS.items():
        summed = dataclasses.replace(request, row_sum="bfloat16" if operation.row_sum else None)
        works[name] = pool.work(operation.widths, operation.ours, summed)
        works["unfused " + name] = pool.work(operation.widths, unfused(operation, request))
    times = race(works, seconds, rounds=3)

    def cell(name: str) -> str:
        reads = sum(operation.widths) - 1 + (name in ("fp8", "nvfp4"))
        bound = times["copy"] + reads * times["read"]
        return f"{bound / times[name]:.2f}x {times['unfused ' + name] / times[name]:.1f}x ({times[name] * 1e6:.0f})"

    return [cell(name) for name in REQUESTS]


def compare_norm_backward(pool: Pool, seconds: float) -> str:
    weight, bias = torch.randn(2, pool.cols, dtype=torch.bfloat16)
    x = pool.buffers[0][: pool.rows * pool.cols].view(pool.rows, -1)
    out = torch.empty_like(x)
    statistics = fused.norm(x)[1]
    _, *saved = aten.native_layer_norm(x, [pool.cols], weight, bias, 1e-5)
    works: dict[str, Callable[[Tensor, Tensor], object]] = {
        "add": lambda g, x: torch.add(g.view(torch.int16), x.view(torch.int16), out=out.view(torch.int16)),
        "ours": lambda g, x: fused.norm_backward(g, x, statistics, weight, bias),
        "pytorch": lambda g, x: aten.native_layer_norm_backward(g, x, [pool.cols], *saved, weight, bias, [True] * 3),
    }
    times = race({name: pool.work((1, 1), work) for name, work in works.items()}, seconds, rounds=3)
    return f"{times['add'] / times['ours']:.2f}x {times['pytorch'] / times['ours']:.1f}x ({times['ours'] * 1e6:.0f})"


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, action="append", help="rows and columns of the result")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contender")
    arguments = parser.parse_args()
    for shape in arguments.shape or SHAPES:
        pool = Pool(*shape)
        rows = [[name, *compare(pool, op, arguments.seconds)] for name, op in operations(shape[1]).items()]
        rows.append(
            ["layer_norm_backward", *[""] * (len(REQUESTS) - 1), compare_norm_backward(pool, arguments.seconds)]
        )
        report(
            f"{label(shape)}: speed over a copy's, and over the unfused pair's (microseconds)", ["", *REQUESTS], rows
        )


if __name__ == "__main__":
    main()
