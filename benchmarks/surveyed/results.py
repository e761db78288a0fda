"""What the survey finds, and the rules that it holds that against."""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

LEAST_SHARE = 0.5
SLACK = 1.25


@dataclasses.dataclass(frozen=True)
class Result:
    """`ours` and `theirs` are seconds, or bytes under the setting "memory". `work` grows as the arithmetic does."""

    area: str
    feature: str
    setting: str
    input: str
    ours: float
    theirs: float
    baseline: str
    is_limit: bool = False
    work: float = 1

    @property
    def key(self) -> tuple[str, str, str, str]:
        return self.area, self.feature, self.setting, self.input

    @property
    def ratio(self) -> float:
        """Above 1 is better than the baseline."""
        return self.theirs / self.ours

    def amount(self) -> str:
        return f"{self.ours / 1e6:.0f} MB" if self.setting == "memory" else f"{self.ours * 1e6:,.1f} us"


def load(path: Path) -> list[Result]:
    return [Result(**json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def store(path: Path, results: Iterable[Result]) -> None:
    """Adds to the file. A case that is there already gets its new figures."""
    merged = {result.key: result for result in (*load(path), *results)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(dataclasses.asdict(result)) + "\n" for result in merged.values()))


def by_gap(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.ratio)


def broken_rules(results: list[Result]) -> Iterator[tuple[Result, str]]:
    """Each case that breaks a rule, and how."""
    cases = {result.key: result for result in results}
    for result in by_gap(results):
        if not result.is_limit and result.ratio < LEAST_SHARE:
            yield result, "under half of its peer"
        if result.input.endswith("odd") and (even := cases.get((*result.key[:3], result.input[:-3] + "round"))):
            # Less arithmetic need not take less time, since a call has a fixed cost.
            behind = result.ours / even.ours / max(result.work / even.work, 1)
            if behind > SLACK:
                yield result, f"{behind - 1:.0%} behind its round neighbour"
        if (tenth := re.fullmatch(r"(\d+)0( tokens)", result.input)) and (
            smaller := cases.get((*result.key[:3], tenth[1] + tenth[2]))
        ):
            # A step at which the baseline grows as much is one out of a cache.
            growth = result.ours / smaller.ours
            if growth > SLACK * max(result.work / smaller.work, result.theirs / smaller.theirs):
                yield result, f"{growth:.0f} times the time of a tenth of the tokens"
