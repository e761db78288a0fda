"""What a checkpoint holds, matrix by matrix, and how far that is from the model that it was made from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from nybble.checkpoint.building import skeleton
from nybble.checkpoint.contents import Assembly, sort_contents
from nybble.checkpoint.dialects import Quantization
from nybble.checkpoint.export import scheme_name
from nybble.checkpoint.reader import Checkpoint, Entry, read_config
from nybble.checkpoint.source import Source, mapped
from nybble.checkpoint.stored import StoredWeight
from nybble.errors import CheckpointError
from nybble.pytorch.models.packed import HALVES, split_gate
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor


@dataclasses.dataclass
class Row:
    """One matrix, or one stack of experts.

    Attributes:
        scheme: Or the type of one that is not quantized.
        error: The norm of its difference from the original, over the original's norm.
    """

    name: str
    shape: list[int]
    scheme: str
    activations: str | None
    bytes: int
    bits: float
    error: float | None = None


@dataclasses.dataclass
class Inspection:
    """`bytes` is that of every tensor, and `bits` the mean over the matrices."""

    dialect: str | None
    bytes: int
    bits: float
    modules: list[Row]


def _row(name: str, shape: Iterable[int], scheme: str, activations: str | None, nbytes: int) -> Row:
    sizes = list(shape)
    return Row(name, sizes, scheme, activations, nbytes, 8 * nbytes / max(math.prod(sizes), 1))


def _packed_row(assembly: Assembly) -> Row:
    place, pieces = assembly.place, list(assembly.pieces.values())
    setting, inputs = pieces[0].setting, pieces[0].setting.activations
    return _row(
        place.module if place.weight == "weight" else f"{place.module}.{place.weight}",
        place.shape,
        scheme_name(setting.weights),
        None if inputs is None else scheme_name(inputs) + (" static" if setting.is_static else ""),
        sum(entry.nbytes for piece in pieces for entry in piece.entries.values()),
    )


def _values(piece: StoredWeight) -> Iterable[Tensor]:
    """Each matrix of it."""
    parts = [piece.read(part) if part in piece.entries else None for part in ("codes", "scales", "global_scale")]
    for expert in range(piece.shape[0]) if len(piece.shape) == 3 else (...,):
        codes, scales, factor = (None if part is None else part[expert] for part in parts)
        scheme, shape = piece.setting.weights, piece.shape[-2:]
        yield QuantizedTensor.from_parts(codes, scales, scheme, shape, factor, global_form=piece.row.form).dequantize()


def _relative_error(pairs: Iterable[tuple[Tensor, Tensor]], name: str) -> float:
    error = size = 0.0
    for actual, original in pairs:
        if actual.shape != original.shape:
            raise CheckpointError(f"{name} has shape {list(actual.shape)}, but {list(original.shape)} in the original")
        for rows, exact in zip(actual.split(1024), original.split(1024), strict=True):
            error += (rows.float() - exact).square_().sum().item()
            size += exact.float().square().sum().item()
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _packed_error(assembly: Assembly, original: Source) -> float:
    place = assembly.place
    try:
        layer = original.model.get_submodule(place.module)
    except AttributeError:
        raise CheckpointError(f"{place.module} is not in the original, {original.folder}") from None
    original.entries(place.module)
    stacks = original.matrices(place.module)
    originals: Iterable[Tensor]
    if place.weight in stacks:
        originals = stacks[place.weight]
    else:
        originals = (split_gate(layer, x[None])[HALVES.index(place.weight)][0] for x in stacks["gate_up_proj"])
    pieces = [piece for _, piece in sorted(assembly.pieces.items(), key=lambda item: item[0] or 0)]
    return _relative_error(zip((x for piece in pieces for x in _values(piece)), originals, strict=False), place.module)


def _plain_error(entry: Entry, original: Source) -> float | None:
    other = original.tensors.get(entry.name)
    return None if other is None else _relative_error([(mapped(entry), mapped(other))], entry.name)


def inspect_checkpoint(
    folder: Path,
    original: Source | None = None,
    *,
    trust_remote_code: bool = False,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Inspection:
    """Without an `original` it reads only headers. With one, it holds a matrix or a stack of codes at a time."""
    content, tensors = read_config(folder), Checkpoint(folder)
    quantization = Quantization.take_from(content, folder)
    model = skeleton(content, tensors, trust_remote_code)
    contents = sort_contents(model, tensors, quantization, rounds_inputs=False, to_fnuz=False)
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    packed = [
        each for name in sorted(contents.packed, key=order.__getitem__) for each in contents.packed[name].values()
    ]
    plain = [entry for entry in contents.plain.values() if len(entry.shape) >= 2 and not entry.name.endswith("bias")]
    rows: list[Row] = []

    def add(row: Row, error: float | None) -> None:
        rows.append(dataclasses.replace(row, error=error))
        progress(len(rows), len(packed) + len(plain))

    for assembly in packed:
        add(_packed_row(assembly), None if original is None else _packed_error(assembly, original))
    for entry in plain:
        dtype = str(entry.dtype).removeprefix("torch.")
        row = _row(entry.name.removesuffix(".weight"), entry.shape, dtype, None, entry.nbytes)
        add(row, None if original is None else _plain_error(entry, original))
    bits = 8 * sum(row.bytes for row in rows) / max(sum(math.prod(row.shape) for row in rows), 1)
    return Inspection(quantization.dialect, sum(entry.nbytes for entry in tensors.values()), bits, rows)
