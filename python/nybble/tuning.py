"""Which kernel runs a matrix product, and how to find a faster one.

A problem is a dict, as in a log's lines. A solution is a name with parameters, such as "blocked,strip=192".
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import operator
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from nybble import _core, _matmul
from nybble._arguments import Array, check_integer, check_type
from nybble.errors import ArgumentError, ArgumentTypeError

Problem: TypeAlias = dict[str, Any]
Path: TypeAlias = str | os.PathLike[str]


class TuningWarning(UserWarning):
    """A line of a log or of a record file was skipped."""


@dataclasses.dataclass(frozen=True)
class Explanation:
    """What runs a product, and why.

    Attributes:
        origin: "forced", "tuned" (the user's record), "shipped" or "model".
        candidates: What the tuner would try, with the model's choice first.
    """

    problem: Problem
    solution: str
    origin: str
    reason: str
    candidates: list[str]

    def __str__(self) -> str:
        others = "".join(f"\n  {candidate}" for candidate in self.candidates if candidate != self.solution)
        return f"{json.dumps(self.problem)}\nruns on {self.solution} ({self.origin}): {self.reason}" + (
            f"\nOther candidates:{others}" if others else ""
        )


@dataclasses.dataclass(frozen=True)
class Record:
    """The solution to use for one exact problem."""

    problem: Problem
    solution: str
    seconds: float = 0.0


@dataclasses.dataclass(frozen=True)
class Timing:
    """One solution on the bench.

    Attributes:
        seconds: For a call, or 0 if there is a `failure`.
        error: The largest difference from float64 on sampled outputs, over the largest output.
    """

    solution: str
    seconds: float
    error: float
    failure: str


@dataclasses.dataclass(frozen=True)
class BenchResult:
    """Timings in the order asked for. `best` is the first, unless another is clearly faster."""

    problem: Problem
    timings: list[Timing]
    best: Timing


def explain(a: Array, b: Array, **options: Any) -> Explanation:
    """What `nybble.matmul(a, b, **options)` would run. For `linear(a, w)`, ask with `w` and `transpose_b=True`."""
    for name in options.keys() - _matmul.DEFAULTS.keys():
        raise ArgumentTypeError(f"explain: matmul has no argument {name!r}")
    if options.get("out_scheme") is not None and options.get("seed") is None:
        options["seed"] = 0  # asking must not advance a generator
    found = _core.explain(_matmul.arguments({"a": a, "b": b} | options))
    return Explanation(json.loads(found[0]), *found[1:])


def _json(problem: Problem) -> str:
    check_type("problem", problem, dict)
    try:
        return json.dumps(problem, default=operator.index)
    except TypeError as error:
        raise ArgumentTypeError(f"problem holds more than names, integers and flags: {error}") from None


def _read(reader: Any, path: Path) -> list[tuple[Any, ...]]:
    check_type("path", path, (str, os.PathLike))
    entries, skipped = reader(path)
    for message in skipped:
        warnings.warn(message, TuningWarning, stacklevel=3)
    return [(json.loads(problem), *rest) for problem, *rest in entries]


def load(path: Path) -> list[Record]:
    """Puts a file's records to use, and returns them. Lines that this machine cannot use get a `TuningWarning`."""
    return [Record(*entry) for entry in _read(_core.load_records, path)]


def read_records(path: Path) -> list[Record]:
    """What `load` would return, without putting it to use."""
    return [Record(*entry) for entry in _read(_core.read_records, path)]


def unload() -> None:
    """Forgets the user's records."""
    _core.unload_records()


def save(path: Path, record: Record, *, gpu: int = 0) -> None:
    """Adds a record to a file, for this CPU or for GPU number `gpu`. Of two for one problem, the later wins."""
    check_type("path", path, (str, os.PathLike))
    check_type("record", record, Record)
    check_type("solution", record.solution, str)
    check_type("seconds", record.seconds, (int, float))
    check_integer("gpu", gpu)
    _core.save_record(path, _json(record.problem), gpu, record.solution, record.seconds)


@contextlib.contextmanager
def log(path: Path) -> Iterator[None]:
    """Adds each distinct problem that any thread multiplies meanwhile, and its count, to a file."""
    check_type("path", path, (str, os.PathLike))
    _core.start_log(path)
    try:
        yield
    finally:
        _core.stop_log()


def read_log(path: Path) -> list[tuple[Problem, int]]:
    """Each problem of a log once, with its count."""
    return [(problem, count) for problem, count in _read(_core.read_log, path)]


def _race(problem: Problem, solutions: list[str] | None, seconds: float, rotating_bytes: int, gpu: int) -> BenchResult:
    for solution in solutions or ():
        check_type("a solution", solution, str)
    check_integer("rotating_bytes", rotating_bytes, bits=64)
    check_integer("gpu", gpu)
    check_type("seconds", seconds, (int, float))
    if not 0 <= seconds <= 3600:
        raise ArgumentError(f"seconds is {seconds}, expected 0 to 3600")
    named, entries, best = _core.bench(_json(problem), gpu, solutions, seconds, rotating_bytes)
    timings = [Timing(*entry) for entry in entries]
    return BenchResult(json.loads(named), timings, timings[best])


def bench(
    problem: Problem,
    solutions: str | Sequence[str] = (),
    *,
    seconds: float = 0.05,
    rotating_bytes: int = 96 << 20,
    gpu: int = 0,
) -> BenchResult:
    """Checks and then times solutions on random buffers of its own, taking turns.

    Args:
        solutions: By default the one in use.
        seconds: For each solution that is not dropped early as too slow.
        rotating_bytes: Cycles through copies of `b` that take this much, so that it comes from memory as weights do.
    """
    return _race(problem, [solutions] if isinstance(solutions, str) else list(solutions), seconds, rotating_bytes, gpu)


def tune(problem: Problem, *, seconds: float = 0.05, rotating_bytes: int = 96 << 20, gpu: int = 0) -> BenchResult:
    """Benches every candidate, with the model's choice first. On a CPU a candidate must have the bits of that one."""
    return _race(problem, None, seconds, rotating_bytes, gpu)
