"""GEMM problems on the command line: where they come from, and how they read in a table."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import nybble
from nybble.tuning import Problem

Threads = Annotated[int | None, typer.Option(min=1, max=4096, help="CPU threads, instead of the problem's own.")]
Gpu = Annotated[int, typer.Option(min=0, help="The GPU for problems that are on one.")]
Seconds = Annotated[float, typer.Option(min=0, max=3600, help="Time for each solution.")]
Rotate = Annotated[int, typer.Option(min=0, max=65536, help="MiB of copies of b to cycle through; 0 keeps b in cache.")]


def logged(log: Path) -> list[tuple[Problem, int]]:
    entries = nybble.tuning.read_log(log)
    if not entries:
        raise nybble.ArgumentError(f"{log} holds no problem; run your program with NYBBLE_GEMM_LOG set to make a log")
    return entries


def with_threads(problem: Problem, threads: int | None) -> Problem:
    if problem.get("device") == "cuda":
        return problem
    return problem | {"threads": threads or problem.get("threads") or nybble.cpu.threads()}


def operations(problem: Problem) -> int:
    return int(2 * problem["m"] * problem["n"] * problem["k"] * problem.get("batch", 1))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def label(problem: Problem) -> str:
    """Such as "64 x 4096 x 1024 bfloat16 @ mxfp4.T, bias=float32". Sizes are M x K x N."""
    rest = dict(problem)
    sizes = " x ".join(str(rest.pop(name)) for name in "mkn")
    a, b = (
        _text(rest.pop(f"{x}_scheme", None) or rest.pop(f"{x}_dtype", "float32"))
        + ".T" * rest.pop(f"{x}_transposed", False)
        for x in "ab"
    )
    options = (name if value is True else f"{name}={_text(value)}" for name, value in rest.items())
    return ", ".join([f"{sizes} {a} @ {b}", *options])
