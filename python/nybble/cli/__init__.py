"""The `nybble` command."""

import typer

from nybble.cli.bench import bench
from nybble.cli.evaluate import evaluate
from nybble.cli.info import info
from nybble.cli.inspect import inspect
from nybble.cli.quantize import quantize
from nybble.cli.tune import tune

app = typer.Typer(add_completion=False, no_args_is_help=True)
for command in (info, quantize, inspect, evaluate, tune, bench):
    app.command("eval" if command is evaluate else None)(command)


@app.callback()
def main() -> None:
    """FP8 and FP4 for transformers."""
