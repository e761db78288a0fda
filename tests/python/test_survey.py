"""The survey's rules, and that its tables still run. Nothing here depends on a time."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only
BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def results(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("surveyed.results")


@pytest.mark.parametrize(
    ("cases", "broken"),
    [
        ({"round": (1, 0.6, 1)}, []),
        ({"round": (1, 0.4, 1)}, ["under half of its peer"]),
        ({"round": (1, 1, 1), "odd": (1.3, 1, 1.1)}, []),
        ({"round": (1, 1, 1), "odd": (1.3, 1, 0.9)}, ["30% behind its round neighbour"]),
        ({"10 tokens": (1, 1, 1), "100 tokens": (15, 10, 10)}, ["15 times the time of a tenth of the tokens"]),
        ({"10 tokens": (1, 1, 1), "100 tokens": (15, 15, 10)}, []),
        ({"10 tokens": (1, 1, 1), "100 tokens": (90, 50, 100)}, []),
    ],
)
def test_each_rule_names_what_breaks_it(results, cases, broken):
    found = [
        results.Result("area", "feature", "default", name, ours, theirs, "peer", work=work)
        for name, (ours, theirs, work) in cases.items()
    ]
    assert [how for _, how in results.broken_rules(found)] == broken


@pytest.mark.slow
def test_every_feature_in_a_process_runs(results, tmp_path):
    areas = ["quantizer", "fused", "products", "numpy", "linear", "layers", "training"]
    options = ["--settings", "default", "--inputs", "^10 ", "--seconds", "1e-4", "--areas", *areas]
    files = ["--results", tmp_path / "results", "--plot", tmp_path / "plot.png"]

    subprocess.run([sys.executable, BENCHMARKS / "survey.py", *options, *files], check=True)

    assert {result.area for result in results.load(tmp_path / "results")} == set(areas)
    assert (tmp_path / "plot.png").exists()
