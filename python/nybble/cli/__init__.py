"""The `nybble` command."""

import typer

from nybble.cli.bench import bench
from nybble.cli.info import info
from nybble.cli.tune import tune

app = typer.Typer(add_completion=False, no_args_is_help=True)
for command in (info, tune, bench):
    app.command()(command)


@app.callback()
def main() -> None:
    """FP8 and FP4 for transformers."""
