"""`nybble tune`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import nybble
from nybble import tuning
from nybble.cli import problems
from nybble.cli.common import plain_errors, progress_bar


def _key(problem: tuning.Problem) -> str:
    return json.dumps(problem, sort_keys=True)


def _tune_one(problem: tuning.Problem, output: Path, seconds: float, rotate: int, gpu: int) -> tuple[float, float]:
    """Saves the record, and gives the seconds of the model's choice and of the best."""
    result = tuning.tune(problem, seconds=seconds, rotating_bytes=rotate << 20, gpu=gpu)
    first, best = result.timings[0], result.best
    for timing in result.timings:
        if timing.failure:
            typer.echo(f"nybble: warning: {timing.solution} is left out: {timing.failure}", err=True)
    if first.failure:
        raise nybble.ArgumentError("there is no right result to compare with")
    tuning.save(output, tuning.Record(result.problem, best.solution, best.seconds), gpu=gpu)
    gain = first.seconds / best.seconds
    typer.echo(f"{problems.label(problem)}\n  {best.solution}: {best.seconds * 1e6:.1f} us, {gain:.2f}x of untuned")
    return first.seconds, best.seconds


def tune(
    log: Annotated[Path, typer.Argument(help="Written by a program that ran with NYBBLE_GEMM_LOG set.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", envvar="NYBBLE_TUNING_FILE", help="The record file to add to.")
    ] = Path("nybble-tuning.jsonl"),
    again: Annotated[bool, typer.Option("--again", help="Also tune problems that have a record.")] = False,
    threads: problems.Threads = None,
    gpu: problems.Gpu = 0,
    seconds: problems.Seconds = 0.05,
    rotate: problems.Rotate = 96,
) -> None:
    """Find the fastest solution for each problem of a log, the heaviest first. Run it again to resume."""
    with plain_errors():
        entries = [(problems.with_threads(problem, threads), count) for problem, count in problems.logged(log)]
        if output.exists() and output.samefile(log):
            raise nybble.ArgumentError(f"--output is the log {log} itself")
        output.touch()  # fails now, and not after the first problem
        recorded = {_key(record.problem) for record in tuning.read_records(output)}
        pending = [entry for entry in entries if again or _key(entry[0]) not in recorded]
        pending.sort(key=lambda entry: -problems.operations(entry[0]) * entry[1])
        failures, before, after = 0, 0.0, 0.0
        with progress_bar() as bar:
            for problem, count in bar.track(pending, description="Tuning"):
                try:
                    untuned, tuned = _tune_one(problem, output, seconds, rotate, gpu)
                    before, after = before + untuned * count, after + tuned * count
                except nybble.NybbleError as error:
                    failures += 1
                    typer.echo(f"nybble: {problems.label(problem)}: {error}", err=True)
    gain = f" The logged calls run {before / after:.2f}x as fast." if after else ""
    typer.echo(f"Tuned {len(pending) - failures}; {len(entries) - len(pending)} had a record already.{gain}")
    typer.echo(f"To use the records, set NYBBLE_TUNING_FILE to {output}")
    raise typer.Exit(1 if failures else 0)
