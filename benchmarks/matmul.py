"""`nybble.matmul`: precision modes, epilogues, groups and batches, against PyTorch and NumPy."""

import functools
import math
import sys

import numpy as np
import torch
import torch.nn.functional as F
from timing import label, race, report

import nybble

SHAPES = [(1024, 1024, 1024), (2048, 768, 3072), (1031, 2050, 1543), (3072, 4096, 1024), (128, 128, 128)]
PRECISIONS = ["bf16", "bf16x3", "bf16x6", "fp32", "tf32", "tf32x3"]
call = functools.partial


def precisions() -> None:
    columns = []
    for m, k, n in SHAPES:
        a, b, out = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
        a16, b16, out16 = a.bfloat16(), b.bfloat16(), out.bfloat16()
        times = race(
            {
                "PyTorch bf16": call(torch.mm, a16, b16, out=out16),
                "plain bf16": call(nybble.matmul, a16, b16, out=out16),
                "PyTorch float32": call(torch.mm, a, b, out=out),
            }
            | {f'precision="{name}"': call(nybble.matmul, a, b, precision=name, out=out) for name in PRECISIONS},
            rounds=5,
        )
        # Apart, because OpenBLAS's threads spin for a while after a call and would slow whoever came next.
        times |= race({"NumPy float32": call(np.matmul, a.numpy(), b.numpy(), out=out.numpy())}, rounds=5)
        race({"rest": call(torch.mm, a16, b16, out=out16)})
        columns.append(
            {name: f"{times['PyTorch bf16'] / t:.2f}x ({2 * m * k * n / t / 1e9:.0f})" for name, t in times.items()}
        )
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report("M x K x N: speed over PyTorch's bfloat16 (GFLOP/s)", ["", *map(label, SHAPES)], rows)


def epilogues() -> None:
    shapes = [(2048, 1024, 4096), (2048, 4096, 1024), (1999, 768, 3000), (4096, 256, 1024)]
    columns = []
    for m, k, n in shapes:
        a, w, bias = (torch.randn(shape).bfloat16() for shape in ((m, k), (n, k), (n,)))
        bare = call(nybble.matmul, a, w.T)
        fused = call(bare, bias=bias, activation="gelu")
        aux, bias_grad = torch.randn(m, n).bfloat16(), torch.empty(n)
        times = race(
            {"bare": bare, "bias, GELU": fused}
            | {f"bias, GELU, {name}": call(fused, out_scheme=name) for name in ("mxfp8", "mxfp4", "fp8_block", "nvfp4")}
            | {
                "bias, GELU, aux": call(fused, aux=aux),
                "GELU's gradient, bias_grad": call(
                    bare, activation="gelu", backward=True, aux=aux, bias_grad=bias_grad
                ),
                "PyTorch's bias, GELU": lambda a=a, w=w, bias=bias: F.gelu(F.linear(a, w, bias)),
            },
            seconds=0.35,
        )
        columns.append({name: f"{t / times['bare'] - 1:+.1%}" for name, t in times.items() if name != "bare"})
    rows = [[name, *(column[name] for column in columns)] for name in columns[0]]
    report("Time over the bare bfloat16 product", ["", *map(label, shapes)], rows)


def loop(a: torch.Tensor, b: torch.Tensor, sizes: list[int], out: torch.Tensor) -> None:
    for rows, matrix, result in zip(a.split(sizes), b, out.split(sizes), strict=True):
        if len(rows):
            torch.mm(rows, matrix, out=result)


def groups() -> None:
    torch.manual_seed(0)
    rows = []
    for most, k, n in [(64, 1024, 1024), (64, 2048, 768), (64, 512, 1408), (64, 256, 256), (8, 2048, 768)]:
        sizes = torch.randint(most + 1, (64,)).tolist()
        used = sum(size > 0 for size in sizes)
        for dtype in (torch.bfloat16, torch.float32):
            a, b, out = (torch.randn(shape).to(dtype) for shape in ((sum(sizes), k), (64, k, n), (sum(sizes), n)))
            cells = []
            for weights in (b, b.view(64, n, k).mT):
                times = race(
                    {
                        "loop": call(loop, a, weights, sizes, out),
                        "nybble": call(nybble.matmul, a, weights, group_sizes=sizes, out=out),
                        "read": call(nybble.amax, b[:used]),
                    },
                    seconds=0.15,
                    rounds=5,
                )
                cells += [f"{times['loop'] / times['nybble']:.2f}x", f"{times['read'] / times['nybble']:.0%}"]
                cells += [f"{2 * sum(sizes) * k * n / times['nybble'] / 1e9:.0f}"]
            rows.append([f"0 to {most} x {k} x {n}", str(dtype)[6:], *cells])
    figures = ["over a loop", "of reading b", "GFLOP/s"]
    report("64 groups; b is [G, K, N], and then [G, N, K]", ["", "", *figures, *figures], rows)


def batches() -> None:
    rows = []
    for shape in [(96, 512, 64, 512), (512, 64, 64, 64), (4096, 16, 16, 16), (1, 16, 16, 16), (1, 1, 4096, 4096)]:
        count, m, k, n = shape
        cells = []
        for dtype in (torch.bfloat16, torch.float32):
            a, b, out = (torch.randn(count, *sides).to(dtype) for sides in ((m, k), (k, n), (m, n)))
            times = race({"torch": call(torch.bmm, a, b, out=out), "nybble": call(nybble.matmul, a, b, out=out)}, 0.1)
            cells.append(
                f"{times['torch'] / times['nybble']:.2f}x ({2 * math.prod(shape) / times['nybble'] / 1e9:.0f})"
            )
        rows.append([label(shape), *cells])
    report("Batch x M x K x N: speed over torch.bmm (GFLOP/s)", ["", "bfloat16", "float32"], rows)


if __name__ == "__main__":
    for table in (precisions, epilogues, groups, batches):
        if table.__name__ in sys.argv or len(sys.argv) == 1:
            table()
