"""What the commands share: errors and warnings as one line each, and progress bars."""

import contextlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import nybble

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _show_warning(message: object, *_: Any) -> None:
    typer.echo(f"nybble: warning: {message}", err=True)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            yield
        except (nybble.NybbleError, OSError, MemoryError) as error:
            typer.echo(f"nybble: {'out of memory' if isinstance(error, MemoryError) else error}", err=True)
            raise typer.Exit(1) from None


def progress_bar() -> Progress:
    """On standard error, so that results can be piped."""
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=Console(stderr=True))


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise nybble.ArgumentError("--plot needs matplotlib: pip install 'nybble[plots]'") from None
    return Figure((width, height), layout="constrained")


def check_plot_path(path: Path) -> None:
    """Before long work, so that a bad name or a missing package is known at once."""
    formats = new_figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise nybble.ArgumentError(f"--plot is {path}, expected a name that ends in one of: {', '.join(formats)}")
    if not path.parent.is_dir():
        raise nybble.ArgumentError(f"--plot is {path}, but there is no folder {path.parent}")
