"""Times every feature beside its best peer or the hardware's limit, on inputs that nobody tuned to.

Results gather in a file, so a survey can be made in slices. docs/survey.md gives the method.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import re
import statistics
from pathlib import Path
from typing import Any
from unittest import mock

from surveyed import results
from surveyed.results import Result
from timing import report

IN_PROCESS = ["quantizer", "fused", "products", "numpy", "linear", "layers", "training"]
AREAS = [*IN_PROCESS, "compiled", "cpp", "collectives", "programs", "checkpoints"]
SETTINGS = {  # the environment of each
    "default": {},
    "1-thread": {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    "avx2": {
        "NYBBLE_CPU_TARGET": "avx2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENBLAS_CORETYPE": "Haswell",
    },
    "fresh": {},  # the first call and peak memory
}


def run_slice(*arguments: Any) -> list[Result]:
    from surveyed import slices  # loads the libraries, which read their settings then

    return slices.run(*arguments)


def measure(options: argparse.Namespace, setting: str) -> list[Result]:
    areas = [area for area in options.areas if setting == "default" or area in IN_PROCESS]
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, SETTINGS[setting]), concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
        return pool.submit(run_slice, areas, setting, options.features, options.inputs, options.seconds).result()


def cells(result: Result) -> list[str]:
    return [*result.key, result.amount(), f"{result.ratio:.2f}x of {result.baseline}"]


def print_report(found: list[Result], worst: int) -> None:
    columns = ["Area", "Feature", "Setting", "Input", "nybble", "Speed"]
    for is_limit, title in ((False, "Against peers"), (True, "Against limits")):
        if chosen := results.by_gap(result for result in found if result.is_limit == is_limit):
            median = statistics.median(result.ratio for result in chosen)
            report(f"{title}: {len(chosen)} cases, median {median:.2f}x", columns, map(cells, chosen[:worst]))
    broken = [[*cells(result), how] for result, how in results.broken_rules(found)]
    report(f"Broken rules: {len(broken)}", [*columns, "How"], broken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--areas", nargs="+", choices=AREAS, default=AREAS)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--features", default="", help="a regular expression")
    parser.add_argument("--inputs", default="", help="a regular expression")
    parser.add_argument("--seconds", type=float, default=0.01, help="for each contender")
    parser.add_argument("--worst", type=int, default=25, help="cases to list")
    parser.add_argument("--results", type=Path, default=Path("out/survey.jsonl"))
    parser.add_argument("--stored", action="store_true", help="measure nothing, and report what the file holds")
    parser.add_argument("--plot", type=Path, help="draw all that the file holds")
    options = parser.parse_args()

    found = []
    if options.stored:
        found = [
            result
            for result in results.load(options.results)
            if result.area in options.areas
            and (result.setting if result.setting in SETTINGS else "fresh") in options.settings
            and re.search(options.features, result.feature)
            and re.search(options.inputs, result.input)
        ]
    for setting in () if options.stored else options.settings:
        found += measure(options, setting)
        results.store(options.results, found)
    print_report(found, options.worst)
    if options.plot:
        from surveyed.plot import draw

        draw(results.load(options.results), options.plot)


if __name__ == "__main__":
    main()
