"""Traced functions against `torch.compile`: with a quantized result, with a plain one, and their first call."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch
import torch.nn.functional as F
from fused import Pool
from timing import keep_freed_memory, label, race, report

import nybble
from nybble import jit

SHAPES = [(8192, 4096), (4099, 2750), (16, 4096)]
SCHEMES = ["mxfp8", "mxfp4", "fp8_row", "nvfp4"]
FUNCTIONS: dict[str, tuple[Callable[..., object], Callable[..., torch.Tensor]]] = {
    "swiglu": (lambda x, g: x * jit.silu(g), lambda x, g: x * F.silu(g)),
    "squared relu gate": (lambda x, g: x * jit.where(g > 0, g * g, 0), lambda x, g: x * torch.where(g > 0, g * g, 0)),
    "geglu": (lambda x, g: x * jit.gelu(g), lambda x, g: x * F.gelu(g)),
}

FIRST_CALL = """
import time, numpy, nybble
from nybble import jit
x = numpy.ones((64, 64), numpy.float32)
nybble.quantize(x, "mxfp8")
start = time.perf_counter()
jit.function(lambda x, g: x * jit.silu(g))(x, x, out_scheme="mxfp8")
print(time.perf_counter() - start)
"""


def compare(pool: Pool, name: str, seconds: float) -> list[str]:
    """The copy reads both inputs and writes a byte for each element, as in the benchmark of the built-in gates."""
    ours = jit.function(FUNCTIONS[name][0])
    torch.compiler.reset()
    compiled = torch.compile(FUNCTIONS[name][1], dynamic=False)
    out = torch.empty(pool.rows, pool.cols, dtype=torch.uint8)
    works = {
        "copy": pool.work((1,), lambda x: out.copy_(x.view(torch.int16))),
        "read": pool.work((1,), lambda x: x.view(torch.int16).max()),
        "plain": pool.work((1, 1), ours),
        "peer plain": pool.work((1, 1), compiled),
    }
    for scheme in SCHEMES:
        works[scheme] = pool.work((1, 1), lambda x, g, s: ours(x, g, out_scheme=s), scheme)
        works["peer " + scheme] = pool.work((1, 1), lambda x, g, s: nybble.quantize(compiled(x, g), s), scheme)
    times = race(works, seconds, rounds=5)

    def cell(kind: str) -> str:
        of_copy = "" if kind == "plain" else f", {(times['copy'] + times['read']) / times[kind]:.2f}x"
        return f"{times['peer ' + kind] / times[kind]:.2f}x{of_copy} ({times[kind] * 1e6:.0f})"

    return [name, *map(cell, ["plain", *SCHEMES])]


def first_calls() -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NYBBLE_CACHE_DIR": cache}
        runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment) for _ in range(2)]
    return [f"{float(seconds) * 1e3:.1f}" for seconds in runs]


def main() -> None:
    keep_freed_memory()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=2, action="append", help="rows and columns of the bfloat16 inputs")
    parser.add_argument("--function", choices=FUNCTIONS, action="append")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each contender")
    arguments = parser.parse_args()
    for shape in arguments.shape or SHAPES:
        pool = Pool(*shape)
        rows = [compare(pool, name, arguments.seconds) for name in arguments.function or FUNCTIONS]
        title = f"{label(shape)}: speed over torch.compile's and nybble.quantize's, and over a copy's (microseconds)"
        report(title, ["", "plain", *SCHEMES], rows)
    report("Tracing and first call, ms", ["with an empty cache", "from the disk cache"], [first_calls()])


if __name__ == "__main__":
    main()
