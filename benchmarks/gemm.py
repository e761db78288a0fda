"""`nybble.linear` on quantized operands, against PyTorch's bfloat16 GEMM."""

import functools
import math

import torch
from timing import label, race, report

import nybble

SHAPES = [(1024, 1024, 1024), (2048, 768, 3072), (1031, 2050, 1543), (3072, 4096, 1024), (4096, 4096, 4096)]
THIN_SHAPES = [(1, 4096, 4096), (16, 4096, 4096), (4096, 4096, 64)]
SCHEMES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "nvfp4", "mxfp4"]


def with_outliers(x: torch.Tensor) -> torch.Tensor:
    """A few channels 100 times the rest, as in a transformer's activations. MXFP4's scales then cannot be folded."""
    x = x.clone()
    x[:, ::257] *= 100
    return x


def measure(shape: tuple[int, int, int]) -> dict[str, str]:
    m, k, n = shape
    a, w = torch.randn(m, k).bfloat16(), torch.randn(n, k).bfloat16()
    operands = {name: (nybble.quantize(a, name), nybble.quantize(w, name)) for name in SCHEMES}
    operands["mxfp4, outliers"] = nybble.quantize(with_outliers(a), "mxfp4"), operands["mxfp4"][1]
    operands["plain bf16"] = a, w
    out = torch.empty(m, n, dtype=torch.bfloat16)  # reused, so that PyTorch pays for no page faults
    times = race(
        {"PyTorch bf16": lambda: torch.mm(a, w.T, out=out)}
        | {name: functools.partial(nybble.linear, *pair) for name, pair in operands.items()},
        seconds=0.4,
    )
    gigaflops = 2 * math.prod(shape) / 1e9
    return {
        name: f"{times['PyTorch bf16'] / seconds:.2f}x ({gigaflops / seconds:.0f})" for name, seconds in times.items()
    }


def main() -> None:
    for shapes in (SHAPES, THIN_SHAPES):
        results = [measure(shape) for shape in shapes]
        report(
            "GEMM, M x K x N: speed over PyTorch's bfloat16 (GFLOP/s)",
            ["", *map(label, shapes)],
            [[name, *(result[name] for result in results)] for name in results[0]],
        )


if __name__ == "__main__":
    main()
