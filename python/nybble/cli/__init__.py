"""The `nybble` command."""

import typer

from nybble.cli.info import info

app = typer.Typer(add_completion=False, no_args_is_help=True)
app.command()(info)


@app.callback()
def main() -> None:
    """FP8 and FP4 for transformers."""
