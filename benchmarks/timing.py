"""Interleaved timing, so that every contender sees the same machine."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

Work = Callable[[], object]


def race(contenders: Mapping[str, Work], seconds: float = 0.25, rounds: int = 7) -> dict[str, float]:
    """Seconds a call: the median over rounds, in each of which every contender runs for `seconds / rounds`."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            work()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / rounds:
                work()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def report(title: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*columns, title=title, box=box.MARKDOWN, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(width=160).print(table)


def label(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
