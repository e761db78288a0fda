"""Runs areas under one setting. The process must have started with that setting's environment."""

import multiprocessing
import re
from collections.abc import Iterator, Sequence

import torch
from timing import keep_freed_memory

from surveyed import modules, operations, programs
from surveyed.feature import Feature, Program
from surveyed.results import Result

TABLES: dict[str, Sequence[Feature | Program]] = {
    "quantizer": operations.QUANTIZER,
    "fused": operations.FUSED,
    "products": operations.PRODUCTS,
    "numpy": operations.NUMPY,
    "linear": modules.LINEAR,
    "layers": modules.LAYERS,
    "training": modules.TRAINING,
    "compiled": modules.COMPILED,
    "cpp": programs.CPP,
    "collectives": programs.COLLECTIVES,
    "programs": programs.PROGRAMS,
    "checkpoints": programs.CHECKPOINTS,
}


def _first_call_and_peak(area: str, index: int, side: int) -> tuple[float, float]:
    torch.set_num_threads(1)  # as nybble does after a fork
    return TABLES[area][index].first_call_and_peak(side)


def footprints(area: str, features: str) -> Iterator[Result]:
    """Each contender gets a fork of this process, which has only imported."""
    for index, feature in enumerate(TABLES[area]):
        if isinstance(feature, Feature) and feature.footprint and re.search(features, feature.name):
            with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
                ours, theirs = (pool.apply(_first_call_and_peak, (area, index, side)) for side in (0, 1))
            for figures in zip(("first call", "memory"), feature.footprint_inputs(), ours, theirs, strict=True):
                yield Result(area, feature.name, *figures, feature.baseline)


def timings(area: str, setting: str, features: str, inputs: str, seconds: float) -> Iterator[Result]:
    keep_freed_memory()
    torch.manual_seed(0)
    for feature in TABLES[area]:
        if re.search(features, feature.name):
            yield from feature.measure(area, setting, lambda name: bool(re.search(inputs, name)), seconds)


def run(areas: Sequence[str], setting: str, features: str, inputs: str, seconds: float) -> list[Result]:
    if setting == "fresh":
        return [result for area in areas for result in footprints(area, features)]
    return [result for area in areas for result in timings(area, setting, features, inputs, seconds)]
