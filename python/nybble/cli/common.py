"""What the commands share: errors and warnings as one line each, and progress bars."""

import contextlib
import gc
import importlib.util
import json
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.progress import Progress

import nybble

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")]
Original = Annotated[str | None, typer.Option(help="The model that it was made from, to compare with.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run Python files that come with a model.")]


def _show_warning(message: object, *_: Any) -> None:
    typer.echo(f"nybble: warning: {message}", err=True)


def _is_out_of_memory(error: Exception) -> bool:
    """On a CPU, PyTorch raises a bare RuntimeError."""
    is_pytorchs = type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error)
    return isinstance(error, MemoryError) or is_pytorchs


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        try:
            yield
        except Exception as error:
            if not (_is_out_of_memory(error) or isinstance(error, nybble.NybbleError | OSError)):
                raise
            typer.echo(f"nybble: {'out of memory: ' * _is_out_of_memory(error)}{error}", err=True)
            raise typer.Exit(1) from None


def progress_bar() -> Progress:
    """On standard error, so that results can be piped."""
    return Progress(*Progress.get_default_columns(), console=Console(stderr=True))


@contextlib.contextmanager
def progress_callback(description: str) -> Iterator[Callable[[int, int], None]]:
    """A function of the work done and its total. The bar appears at its first call."""
    bar = progress_bar()
    task = bar.add_task(description)
    with contextlib.ExitStack() as stack:

        def update(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)
            if not bar.live.is_started:
                stack.enter_context(bar)

        yield update


def require_models() -> None:
    """Imports PyTorch, and only looks for the rest, which would take seconds more."""
    for name in ("torch", "transformers", "accelerate", "huggingface_hub"):
        if importlib.util.find_spec(name) is None:
            raise nybble.ArgumentError(f"this command needs {name}: pip install 'nybble[models]'")
    if "torch" not in sys.modules:
        gc.disable()  # its objects live for good, and sweeping them now and at exit takes a quarter of a short run
        try:
            importlib.import_module("torch")
        finally:
            gc.freeze()
            gc.enable()


def checked_device(name: str) -> Any:
    import torch

    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or (
        device.type != "cpu" and (device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count())
    ):
        raise nybble.ArgumentError(
            f"--device is {name}, expected cpu or one of {torch.cuda.device_count()} CUDA devices"
        )
    return device


def print_json(value: Any) -> None:
    """JSON has no NaN or Inf, so those are strings."""

    def cleaned(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: cleaned(item) for key, item in x.items()}
        if isinstance(x, list):
            return list(map(cleaned, x))
        return str(x) if isinstance(x, float) and not math.isfinite(x) else x

    typer.echo(json.dumps(cleaned(value), indent=2))


def size_label(nbytes: int) -> str:
    return filesize.decimal(nbytes, precision=2)


def new_figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise nybble.ArgumentError("--plot needs matplotlib: pip install 'nybble[plots]'") from None
    return Figure((width, height), layout="constrained")


def save_figure(figure: Any, path: Path, **options: Any) -> None:
    """Whole or not at all."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".") as folder:
        figure.savefig(Path(folder, path.name), **options)
        Path(folder, path.name).replace(path)


def check_plot_path(path: Path) -> None:
    """Before long work, so that a bad name or a missing package is known at once."""
    formats = new_figure(1, 1).canvas.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise nybble.ArgumentError(f"--plot is {path}, expected a name that ends in one of: {', '.join(formats)}")
    if not path.parent.is_dir():
        raise nybble.ArgumentError(f"--plot is {path}, but there is no folder {path.parent}")
