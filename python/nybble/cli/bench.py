"""`nybble bench`."""

import csv
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.markup import escape
from rich.table import Column, Table

import nybble
from nybble import tuning
from nybble.cli import problems
from nybble.cli.common import AsJson, check_plot_path, new_figure, plain_errors, progress_bar, save_figure

Row = dict[str, Any]
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_PANEL = "A problem, instead of a log"


def _flag(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=_PANEL, show_default=False)


def _typed(name: str, kind: str | None) -> tuning.Problem:
    kind = kind and _DTYPES.get(kind.lower(), kind.lower())
    return {f"{name}_dtype" if kind in _DTYPES.values() else f"{name}_scheme": kind}


def _with_defaults(problem: tuning.Problem, bias: bool, accumulate: bool) -> tuning.Problem:
    """The output has the type of `a`, as in `matmul`, and the bias and `c` have the output's."""
    if missing := [f"-{name}" for name in "mnk" if name not in problem]:
        raise nybble.ArgumentError(f"give a log, or a problem with -m, -n and -k; {', '.join(missing)} is missing")
    dtype = problem.get("out_dtype") or problem.get("a_dtype", "bfloat16" if "a_scheme" in problem else "float32")
    implied = {"out_dtype": "out_scheme" not in problem, "bias": bias, "c": accumulate}
    return {name: dtype for name, wanted in implied.items() if wanted} | problem


def _rows(result: tuning.BenchResult, count: int) -> list[Row]:
    operations = problems.operations(result.problem)
    return [
        {
            "problem": result.problem,
            "count": count,
            "solution": timing.solution,
            "microseconds": round(timing.seconds * 1e6, 2),
            "gflops": round(operations / timing.seconds / 1e9, 2) if timing.seconds else 0.0,
            "error": None if timing.failure else float(f"{timing.error:.2g}"),
            "failure": timing.failure,
        }
        for timing in result.timings
    ]


def _print_table(rows: list[Row]) -> None:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Calls", "us", "GFLOP/s", "Error"))
    table = Table(Column("Problem (M x K x N)"), Column("Solution", overflow="fold"), *numbers, box=None)
    for row, previous in zip(rows, [{}, *rows], strict=False):
        name = "" if row["problem"] == previous.get("problem") else problems.label(row["problem"])
        figures = ("-" if row["failure"] else str(row[key]) for key in ("count", "microseconds", "gflops", "error"))
        table.add_row(escape(name), escape(row["solution"]), *figures)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def _print_csv(rows: list[Row]) -> None:
    writer = csv.DictWriter(sys.stdout, [*"mnk", *rows[0]], lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(row | {name: row["problem"][name] for name in "mnk"} | {"problem": json.dumps(row["problem"])})


def _plot(rows: list[Row], path: Path) -> None:
    shown = rows[:200]
    figure = new_figure(12, 1.2 + 0.36 * len(shown))
    axes = figure.subplots()
    axes.bar_label(axes.barh(range(len(shown)), [row["gflops"] for row in shown]), fmt="%.0f", padding=3)
    names = [f"{problems.label(row['problem'])[:110]}\n{row['solution'][:110]}" for row in shown]
    axes.set_yticks(range(len(shown)), names, fontsize=7, parse_math=False)
    title = f"The first {len(shown)} of {len(rows)} timings" if len(rows) > len(shown) else ""
    axes.set(xlabel="GFLOP/s", ylim=(len(shown) - 0.4, -0.6), title=title)
    save_figure(figure, path, dpi=110)


def bench(
    log: Annotated[Path | None, typer.Argument(help="A log, or a record file.", show_default=False)] = None,
    m: Annotated[int | None, _flag("-m", "--m", help="Rows of a; with groups, of them all.")] = None,
    n: Annotated[int | None, _flag("-n", "--n", help="Columns of b.")] = None,
    k: Annotated[int | None, _flag("-k", "--k", help="Length of the sum.")] = None,
    batch: Annotated[int | None, _flag(help="Matrices in a batch.")] = None,
    groups: Annotated[int | None, _flag(help="Groups, of random sizes.")] = None,
    a: Annotated[str | None, _flag("--a", help="A dtype or a scheme; float32 by default.")] = None,
    b: Annotated[str | None, _flag("--b", help="The same; by default that of a.")] = None,
    out: Annotated[str | None, _flag(help="The same, for the result.")] = None,
    transpose_a: Annotated[bool, _flag("--transpose-a", help="Store a column by column.")] = False,
    transpose_b: Annotated[bool, _flag("--transpose-b", help="Store b as a layer's weight is.")] = False,
    precision: Annotated[str | None, _flag(help="For float32 operands.")] = None,
    activation: Annotated[str | None, _flag(help="Such as gelu.")] = None,
    bias: Annotated[bool, _flag("--bias", help="Add a bias.")] = False,
    accumulate: Annotated[bool, _flag("--accumulate", help="Add beta * c.")] = False,
    device: Annotated[str | None, _flag(help="cpu or cuda.")] = None,
    solution: Annotated[list[str] | None, typer.Option(help="Time this one. Repeat it to compare.")] = None,
    every: Annotated[bool, typer.Option("--all", help="Time every candidate.")] = False,
    records: Annotated[Path | None, typer.Option(help="Load this record file first.")] = None,
    threads: problems.Threads = None,
    gpu: problems.Gpu = 0,
    seconds: problems.Seconds = 0.2,
    rotate: problems.Rotate = 96,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart, as PNG, SVG or PDF.")] = None,
) -> None:
    """Check and time matrix products: those of a log, or one that flags describe."""
    flags = {"m": m, "n": n, "k": k, "batch": batch, "groups": groups, "precision": precision, "device": device}
    flags |= {"activation": activation, "a_transposed": transpose_a or None, "b_transposed": transpose_b or None}
    flags |= _typed("a", a) | _typed("b", b or a) | _typed("out", out)
    given = {name: value for name, value in flags.items() if value is not None}
    with plain_errors():
        for clash, names in (
            (log and (given or bias or accumulate), "a log and the flags of a problem"),
            (as_json and as_csv, "--json and --csv"),
            (solution and every, "--solution and --all"),
        ):
            if clash:
                raise nybble.ArgumentError(f"{names} exclude each other")
        if plot:
            check_plot_path(plot)
        if records:
            tuning.load(records)
        entries = problems.logged(log) if log else [(_with_defaults(given, bias, accumulate), 1)]
        rows: list[Row] = []
        failures = []
        timing: dict[str, Any] = {"seconds": seconds, "rotating_bytes": rotate << 20, "gpu": gpu}
        with progress_bar() as bar:
            for problem, count in bar.track(entries, description="Timing") if len(entries) > 1 else entries:
                problem = problems.with_threads(problem, threads)
                try:
                    result = (
                        tuning.tune(problem, **timing) if every else tuning.bench(problem, solution or (), **timing)
                    )
                    rows += _rows(result, count)
                except nybble.NybbleError as error:
                    failures.append(f"{problems.label(problem)}: {error}")
        if not rows:
            raise nybble.ArgumentError("\n".join(failures))
        if as_json:
            typer.echo(json.dumps(rows, indent=2))
        else:
            (_print_csv if as_csv else _print_table)(rows)
        if plot:
            _plot(rows, plot)
    failures += [f"{row['solution']} failed: {row['failure']}" for row in rows if row["failure"]]
    for failure in failures:
        typer.echo(f"nybble: {failure}", err=True)
    raise typer.Exit(1 if failures else 0)
