"""Builds nybble and checks it on this machine's GPU, with no network: `python3 tools/gpu_report.py [FOLDER]`.

It needs a Python that has PyTorch, scikit-build-core, nanobind and the test packages, and Highway in .deps/. Steps
run with the most telling first. Each has its own time limit and log, and none stops the rest. FOLDER gets report.md,
which is rewritten after each step, and logs.txt.
"""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build" / "gpu"
TOTAL_SECONDS = 570


class Step(NamedTuple):
    title: str
    seconds: int
    command: list[str]
    is_result: bool = False  # whether its output belongs in the report even if it succeeds


def steps() -> list[Step]:
    python = sys.executable
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-rfE", "-m", "not slow"]
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if importlib.util.find_spec("xdist") else []
    kernels, gemm, matmul = first = [f"tests/python/test_cuda_{name}.py" for name in ("kernels", "gemm", "matmul")]
    others = ["tests/python", "-m", "gpu and not slow", *(f"--ignore={path}" for path in first)]
    block = ["benchmarks/block.py", "--device", "cuda", "--parts", "long", "memory", "--no-compile"]
    sanitizer = [shutil.which("compute-sanitizer") or "compute-sanitizer", "--error-exitcode=1"]
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"]  # so that each tensor has bounds of its own
    quick = [*pytest, "-m", "not thorough"]
    install = [python, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-deps", "--upgrade"]
    return [
        Step("Build", 150, [*install, "--target", str(WORK / "site"), "."]),
        Step("What was found", 20, [python, "-m", "nybble", "info"], is_result=True),
        Step("Kernels against the CPU's bits", 60, [*pytest, *workers, kernels]),
        Step("Every route against float64", 60, [*pytest, *workers, gemm]),
        Step("Benchmarks", 90, [python, "benchmarks/gpu.py"], is_result=True),
        Step("A block: FP8 should reach 1.5x", 40, [python, *block], is_result=True),
        Step("Epilogues, precisions and few tokens", 60, [*pytest, *workers, matmul]),
        Step("Fusion, streams, graphs, collectives and users' code", 90, [*pytest, *workers, *others]),
        Step("The whole suite on cuda", 150, [*pytest, *workers, "tests/python", "--device", "cuda"]),
        Step("compute-sanitizer: memcheck", 80, [*uncached, *sanitizer, "--tool=memcheck", *quick, kernels, gemm]),
        Step("compute-sanitizer: racecheck", 80, [*sanitizer, "--tool=racecheck", *quick, kernels]),
    ]


def run(step: Step, seconds: float) -> tuple[str, str]:
    """The outcome and the output."""
    if seconds < 5:
        return "not run: out of time", ""
    environment = os.environ | {
        "PYTHONPATH": str(WORK / "site"),
        "PYTHONUNBUFFERED": "1",
        "NYBBLE_CACHE_DIR": str(WORK / "cache"),
        "SKBUILD_BUILD_DIR": str(WORK / "objects"),
        "OMP_NUM_THREADS": "2",
    }
    try:
        process = subprocess.Popen(
            step.command,
            cwd=ROOT,
            env=environment,
            text=True,
            errors="replace",
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        return "not run", str(error)
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return "stopped at its time limit", process.communicate()[0]
    if re.search(r"^\d+ skipped", output, re.MULTILINE):
        return "not run: every test was skipped", output
    return "passed" if process.returncode == 0 else f"failed with status {process.returncode}", output


def main() -> int:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "out" / "gpu"
    folder.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + TOTAL_SECONDS
    report, logs, outcomes = "# nybble on a GPU\n", "", []
    for step in steps():
        start = time.monotonic()
        outcome, output = run(step, min(step.seconds, deadline - start))
        heading = f"{step.title}: {outcome} ({time.monotonic() - start:.0f} s)"
        shown = output.splitlines()[0 if step.is_result else -1 if outcome == "passed" else -25 :]
        report += "\n".join(["", f"## {heading}", "", "```", *shown, "```", ""])
        logs += f"===== {heading}\n{output}\n"
        (folder / "report.md").write_text(report)
        (folder / "logs.txt").write_text(logs)
        outcomes.append(outcome)
        print(heading, flush=True)
    print(f"Wrote {folder / 'report.md'}")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
