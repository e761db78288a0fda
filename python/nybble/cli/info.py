"""`nybble info`."""

import importlib.metadata
import json
import platform
from typing import Any

import rich
import typer
from rich.markup import escape
from rich.table import Table

import nybble
from nybble.cli.common import AsJson, plain_errors
from nybble.recipe import RECIPES


def _installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _routes() -> dict[str, dict[str, str]]:
    """For the GPUs that are present or, with none, for each generation."""
    capabilities = sorted({gpu.capability for gpu in nybble.cuda.gpus()}) or [80, 89, 90, 100, 120]
    return {
        name: {f"sm_{chip}": " / ".join(dict.fromkeys(nybble.cuda.routes(kind(), chip))) for chip in capabilities}
        for name, kind in RECIPES.items()
    }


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
        "cuda": {
            "libraries": [library._asdict() for library in nybble.cuda.libraries()],
            "gpus": [gpu._asdict() for gpu in nybble.cuda.gpus()],
            "routes": _routes(),
        },
    }


def info(as_json: AsJson = False) -> None:
    """Show versions, the instruction set in use, the CUDA libraries found, and the route of each recipe."""
    with plain_errors():
        found = facts()
    if as_json:
        typer.echo(json.dumps(found, indent=2))
        return
    table = Table(show_header=False, box=None)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    cuda = found.pop("cuda")
    found |= {lib["name"]: f"{lib['version']} {lib['detail']}".strip() for lib in cuda["libraries"]}
    found["GPUs"] = [f"{gpu['name']} (sm_{gpu['capability']})" for gpu in cuda["gpus"]] or "none"
    for name, value in found.items():
        text = ", ".join(value) if isinstance(value, list) else str(value or "not installed")
        table.add_row(name.replace("_", " "), escape(text))
    routes = Table("GPU route", *cuda["routes"]["fp8"], box=None)
    for name, by_chip in cuda["routes"].items():
        routes.add_row(name, *by_chip.values())
    rich.print(table, "", routes)
