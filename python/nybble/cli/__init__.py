"""The `nybble` command."""

from typing import Annotated

import typer

import nybble
from nybble.cli.bench import bench
from nybble.cli.evaluate import evaluate
from nybble.cli.info import info
from nybble.cli.inspect import inspect
from nybble.cli.quantize import quantize
from nybble.cli.tune import tune

app = typer.Typer(add_completion=False, no_args_is_help=True)
for command in (info, quantize, inspect, evaluate, tune, bench):
    app.command("eval" if command is evaluate else None)(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"nybble {nybble.__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """FP8 and FP4 for transformers."""
