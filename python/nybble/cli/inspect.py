"""`nybble inspect`."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from nybble.cli import common


def _print(inspection: Any, has_errors: bool) -> None:
    numbers = [Column(title, justify="right") for title in ("Bits", "Size", "Error")[: 3 if has_errors else 2]]
    table = Table("Module", "Shape", "Weights", "Inputs", *numbers, box=box.SIMPLE_HEAD, pad_edge=False)
    for row in inspection.modules:
        cells = [row.name, " x ".join(map(str, row.shape)), row.scheme, row.activations or "", f"{row.bits:.2f}"]
        error = ["" if row.error is None else f"{row.error:.2%}"] if has_errors else []
        table.add_row(*cells, common.size_label(row.bytes), *error)
    Console(width=240, markup=False).print(table)  # wide enough that no name is cut
    size = common.size_label(inspection.bytes)
    typer.echo(f"{inspection.dialect or 'Not quantized'}: {size}, {inspection.bits:.2f} bits a weight")


def _plot(inspection: Any, has_errors: bool, path: Path) -> None:
    """Sizes by kind of matrix and, with an original, each kind's error through the layers."""
    kinds: dict[str, list[tuple[int, Any]]] = {}
    for row in inspection.modules:
        layer = re.search(r"\.(\d+)\.", row.name)
        kind = re.sub(r"\.\d+\.", ".*.", row.name[layer.end() :]) if layer else row.name
        kinds.setdefault(f"{kind} ({row.scheme})", []).append((int(layer[1]) if layer else 0, row))
    figure = common.new_figure(12 if has_errors else 7, max(4, 1 + 0.3 * len(kinds)))
    sizes, *others = figure.subplots(1, 1 + has_errors, squeeze=False)[0]
    colors = [f"C{i}" for i in range(len(kinds))]
    sizes.barh(list(kinds), [sum(row.bytes for _, row in rows) / 1e6 for rows in kinds.values()], color=colors)
    sizes.set(xlabel="MB", title=f"{inspection.bits:.2f} bits a weight")
    sizes.invert_yaxis()
    for errors in others:
        for color, rows in zip(colors, kinds.values(), strict=True):
            if points := [(layer, 100 * row.error) for layer, row in rows if row.error]:
                errors.plot(*zip(*points, strict=True), marker="o", markersize=4, color=color)
        errors.set(xlabel="layer", ylabel="%", title="Error against the original")
        errors.locator_params(axis="x", integer=True)
    common.save_figure(figure, path)


def inspect(
    model: common.Model,
    original: common.Original = None,
    plot: Annotated[Path | None, typer.Option(help="Draw sizes and errors in this file.")] = None,
    as_json: common.AsJson = False,
    trust_remote_code: common.TrustRemoteCode = False,
) -> None:
    """Show the scheme, bits and size of each matrix of a model, and its error against the original."""
    with common.plain_errors():
        common.require_models()
        if plot is not None:
            common.check_plot_path(plot)
        from nybble.checkpoint.inspection import inspect_checkpoint
        from nybble.checkpoint.reader import locate
        from nybble.checkpoint.source import Source

        folder, source = locate(model, code=trust_remote_code), None
        if original is not None:
            source = Source(locate(original, code=trust_remote_code), trust_remote_code=trust_remote_code)
        with common.progress_callback("Comparing") as progress:
            inspection = inspect_checkpoint(folder, source, trust_remote_code=trust_remote_code, progress=progress)
        if plot is not None:
            _plot(inspection, source is not None, plot)
    if as_json:
        common.print_json(dataclasses.asdict(inspection))
    else:
        _print(inspection, source is not None)
