"""A row of the survey's tables, and the ways of measuring one."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping

from timing import Work, peak_growth, race

from surveyed.inputs import Input
from surveyed.results import Result, broken_rules

Pair = tuple[Work, Work]
"""nybble's work, and the baseline's."""

ROUNDS = 3
SHORT_LIST = ("1 tokens", "100 tokens", "round")
"""The inputs of the settings other than the default."""

UNNOTICED = 0.02, 2**20
"""A first call and a peak count as at least so many seconds and bytes."""


def elements(case: Input) -> float:
    return case.rows * case.cols


def multiplications(case: Input) -> float:
    return case.rows * case.cols * case.outs


@dataclasses.dataclass(frozen=True)
class Feature:
    """Work in this process.

    Attributes:
        is_limit: The baseline only moves the bytes, and so is the hardware's limit rather than a peer.
        apart: The baseline has a thread pool of its own, whose spinning would slow nybble, and nybble's it.
        footprint: Also measure the first call and the peak memory.
    """

    name: str
    baseline: str
    build: Callable[[Input], Pair]
    inputs: Mapping[str, Input]
    work: Callable[[Input], float] = elements
    is_limit: bool = False
    apart: bool = False
    footprint: bool = False

    def measure(self, area: str, setting: str, wanted: Callable[[str], bool], seconds: float) -> Iterator[Result]:
        """All inputs take turns too, since the rules compare one with another.

        Noise can only add to a time, so if a rule is broken they race again, and each keeps its better time.
        """
        names = [name for name in self.inputs if wanted(name) and (setting == "default" or name in SHORT_LIST)]
        works = {(name, side): work for name in names for side, work in enumerate(self.build(self.inputs[name]))}

        def result(name: str) -> Result:
            figures = times[name, 0], times[name, 1], self.baseline, self.is_limit, self.work(self.inputs[name])
            return Result(area, self.name, setting, name, *figures)

        times = self._race(works, seconds)
        if any(broken_rules(list(map(result, names)))):
            times = {key: min(times[key], again) for key, again in self._race(works, seconds).items()}
        return map(result, names)

    def _race(self, works: dict[tuple[str, int], Work], seconds: float) -> dict[tuple[str, int], float]:
        if not (self.apart and works):
            return race(works, seconds, ROUNDS)
        times: dict[tuple[str, int], float] = {}
        for side in (0, 1):
            times |= race({key: work for key, work in works.items() if key[1] == side}, seconds, ROUNDS)
            time.sleep(0.2)  # until that pool sleeps
        return times

    def footprint_inputs(self) -> tuple[str, str]:
        return "10 tokens", "10000 tokens" if "10000 tokens" in self.inputs else "1000 tokens"

    def first_call_and_peak(self, side: int) -> tuple[float, float]:
        """For a process that has run nothing yet."""
        small, large = (self.inputs[name] for name in self.footprint_inputs())
        work = self.build(small)[side]
        start = time.perf_counter()
        work()
        seconds = time.perf_counter() - start
        return max(seconds, UNNOTICED[0]), max(peak_growth(self.build(large)[side]), UNNOTICED[1])


@dataclasses.dataclass(frozen=True)
class Program:
    """Work in other processes. `run` gives the name of each input, nybble's seconds and the baseline's."""

    name: str
    baseline: str
    run: Callable[[], Iterator[tuple[str, float, float]]]
    is_limit: bool = False

    def measure(self, area: str, setting: str, wanted: Callable[[str], bool], seconds: float) -> Iterator[Result]:
        for name, ours, theirs in self.run() if setting == "default" else ():
            if wanted(name):
                yield Result(area, self.name, setting, name, ours, theirs, self.baseline, self.is_limit)
