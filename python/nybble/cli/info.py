"""`nybble info`."""

import importlib.metadata
import json
import platform
from typing import Annotated, Any

import rich
import typer
from rich.table import Table

import nybble
from nybble.recipe import RECIPES


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def facts() -> dict[str, Any]:
    return {
        "nybble": nybble.__version__,
        "python": platform.python_version(),
        "numpy": _installed("numpy"),
        "torch": _installed("torch"),
        "machine": platform.machine(),
        "cpu_target": nybble.cpu.target(),
        "cpu_targets": nybble.cpu.targets(),
        "threads": nybble.cpu.threads(),
        "formats": list(nybble.FORMATS),
        "schemes": list(nybble.SCHEMES),
        "recipes": [kind.__name__ for kind in RECIPES.values()],
    }


def info(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show versions, the instruction set in use, and what nybble offers."""
    try:
        found = facts()
    except nybble.NybbleError as error:
        typer.echo(f"nybble: {error}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    table = Table(show_header=False, box=None)
    table.add_column(style="bold")
    for name, value in found.items():
        text = ", ".join(value) if isinstance(value, list) else str(value or "not installed")
        table.add_row(name.replace("_", " "), text)
    rich.print(table)
