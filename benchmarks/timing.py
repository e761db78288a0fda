"""Interleaved timing, so that every contender sees the same machine."""

import ctypes
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

Work = Callable[[], object]
Key = TypeVar("Key")


def race(contenders: Mapping[Key, Work], seconds: float = 0.25, rounds: int = 7) -> dict[Key, float]:
    """Seconds a call: the median over rounds, in each of which every contender runs for `seconds / rounds`."""
    times: dict[Key, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            work()
            calls, start = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < seconds / rounds:
                work()
                calls += 1
            times[name].append(elapsed / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def keep_freed_memory() -> None:
    """Or else PyTorch would spend most of its time on the page faults of each large result."""
    m_trim_threshold, m_mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(m_trim_threshold, 2**31 - 1)
        mallopt(m_mmap_max, 0)


def in_new_process(imports: str, work: str = "") -> tuple[float, float]:
    """The seconds of a Python program, and those of its `work` alone."""
    program = f"import time\n{imports}\nstart = time.perf_counter()\n{work}\nprint(time.perf_counter() - start)"
    start = time.perf_counter()
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    seconds = time.perf_counter() - start
    if result.returncode:
        raise SystemExit(result.stderr)
    return seconds, float(result.stdout.split()[-1])


def peak_growth(work: Work) -> int:
    """The most bytes that `work` adds to this process's resident memory. Linux."""

    def resident(field: str) -> int:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def report(title: str, columns: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    table = Table(*columns, title=title, box=box.MARKDOWN, title_justify="left")
    for row in rows:
        table.add_row(*row)
    Console(width=160).print(table)


def label(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))
