"""Sorts the tensors of a checkpoint into packed weights and plain ones. It reads only headers."""

from __future__ import annotations

import dataclasses
import functools
import logging
import re
from collections.abc import Callable
from typing import Any

import torch

from nybble.checkpoint.dialects import Quantization
from nybble.checkpoint.encodings import part_shapes
from nybble.checkpoint.naming import Names, Place
from nybble.checkpoint.reader import Checkpoint, Entry, allocate
from nybble.checkpoint.stored import StoredWeight, stem_of
from nybble.errors import CheckpointError
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor

_CACHE_SCALE = re.compile(r".*\.(?:(?:k|v|kv|q|prob)_scale|[kv]_proj\.output_scale)")
_MARKS_OF_QUANTIZATION = re.compile(
    r".*[._](?:(?:weight|input|activation|output|pre_quant)_(?:global_)?scale(?:_2|_inv)?|scale_inv|zero_point|g_idx"
    r"|input_rotation|svdquant_lora_\w+)"
)

logger = logging.getLogger("nybble")


@dataclasses.dataclass
class Assembly:
    """One weight of the model, from one stored weight or from one for each expert."""

    place: Place
    pieces: dict[int | None, StoredWeight]
    rounds_inputs: bool

    @property
    def _first(self) -> StoredWeight:
        return next(iter(self.pieces.values()))

    def _held(self, scheme: Scheme) -> Scheme:
        return scheme.on("gfx942") if self._first.to_fnuz else scheme

    def _scheme(self) -> Scheme:
        """One scale for each expert is held as one for each row, since a stack's "tensor" is all of it."""
        scheme = self._first.setting.weights
        return scheme.replace(block="row") if scheme.block == "tensor" and len(self.place.shape) == 3 else scheme

    def parts(self) -> list[str]:
        """Those that the model holds."""
        is_static = self.rounds_inputs and self._first.setting.is_static
        return [part for part in self._first.entries if part != "input_scale" or is_static]

    def check(self) -> None:
        first, codes = self._first, self._first.entries["codes"].name
        for expert in () if None in self.pieces else range(self.place.shape[0]):
            if expert not in self.pieces:
                name = re.sub(r"\.\d+(\.\w+\.\w+)$", rf".{expert}\1", codes)
                raise CheckpointError(f"{name} is missing or not quantized, unlike {codes}")
        for piece in self.pieces.values():
            if piece.setting != first.setting:
                raise CheckpointError(f"{piece.stem} has another scheme than {first.stem}, but they share a stack")
            inputs = piece.setting.activations
            if not (self.rounds_inputs and inputs and piece.setting.is_static):
                continue
            advice = "activations=False runs the model without rounding its inputs"
            if piece.row.input_scale is None or (inputs.block != "tensor" and inputs.global_scope == "none"):
                raise CheckpointError(f"{piece.stem}: nybble lacks static scales for inputs of {inputs}; {advice}")
            if "input_scale" not in piece.entries:
                raise CheckpointError(f"{piece.stem}.{piece.row.input_scale} is missing; {advice}")

    def _empty(self, part: str) -> Tensor:
        scheme = self._scheme()
        is_codes = part == "codes" or (part == "scales" and scheme.scale_format != "float32")
        shape = part_shapes(scheme, self.place.shape)[part]
        return torch.empty(shape, dtype=torch.uint8 if is_codes else torch.float32, device="meta")

    def placeholder(self) -> PackedWeight:
        """The weight on the meta device."""
        parts = {part: self._empty(part) for part in self.parts()}
        inputs, form = self._first.setting.activations, self._first.row.form
        values = QuantizedTensor(
            self._held(self._scheme()),
            *(parts["codes"], parts["scales"], self.place.shape, "float32", "row", parts.get("global_scale"), form),
        )
        inputs = self._held(inputs) if inputs and self.rounds_inputs else None
        return PackedWeight(values, inputs, parts.get("input_scale"), form)

    def read(self, part: str) -> Tensor:
        like = self._empty(part)
        if None in self.pieces:
            return self._first.read(part).expand_as(like).contiguous()
        stack = allocate(like.shape, like.dtype)
        for expert, piece in self.pieces.items():
            piece.read_into(part, stack[expert])
        return stack

    def as_stored(self, part: str, x: Tensor) -> dict[str, Tensor]:
        """Undoes `read`."""
        if part == "scales" and self._first.setting.weights.block == "tensor":
            x = x[..., :1, :]
        return {p.entries[part].name: p.as_stored(part, x if e is None else x[e]) for e, p in self.pieces.items()}


@dataclasses.dataclass
class Contents:
    """A checkpoint, as one model takes it.

    Attributes:
        packed: By module, and then by the name that `te.pack` takes.
        plain: What transformers loads in its own way.
        carried: Scales that the model does not use, kept to be saved again.
    """

    packed: dict[str, dict[str, Assembly]]
    plain: dict[str, Entry]
    carried: dict[str, Tensor]

    def readers(self) -> dict[str, Callable[[], Tensor]]:
        """For each buffer of the packed layers, a function that reads it."""
        return {
            f"{module}.{name}_{part}": functools.partial(assembly.read, part)
            for module, weights in self.packed.items()
            for name, assembly in weights.items()
            for part in assembly.parts()
        }


def sort_contents(
    model: Any, tensors: Checkpoint, quantization: Quantization, rounds_inputs: bool, to_fnuz: bool
) -> Contents:
    """Decides each module by the tensors that are there, and then checks those against the config and the model."""
    names = Names(model)
    packed: dict[str, dict[str, Assembly]] = {}
    rest = dict(tensors)
    for entry in tensors.values():
        if (found := stem_of(entry)) is None:
            continue
        stem, is_stack = found
        place = names.place(entry.name, stem, is_stack)
        if place is None:
            if names.is_unwanted(entry.name):
                continue
            raise CheckpointError(f"{entry.name} has no place in a {type(model).__name__} of this config")
        own = place.module if place.weight == "weight" else f"{place.module}.{place.weight}"
        aliases = [stem, own if place.expert is None else f"{place.module}.{place.expert}.{place.weight}"]
        layer = names.modules[place.module]
        classes = ["Embedding" if isinstance(layer, torch.nn.Embedding) else "Linear", type(layer).__name__]
        setting = quantization.setting_for(entry.name, aliases, classes)
        stored = StoredWeight.find(
            *(tensors, stem, str(quantization.dialect), setting, place.shape[place.expert is not None :]),
            is_transposed=is_stack and place.is_transposed,
            to_fnuz=to_fnuz,
        )
        assembly = packed.setdefault(place.module, {}).setdefault(place.weight, Assembly(place, {}, rounds_inputs))
        if assembly.pieces.setdefault(place.expert, stored) is not stored:
            raise CheckpointError(f"{entry.name} is a second copy of {own}")
        for part, taken in stored.entries.items():
            if part != "input_scale" or setting.is_static:
                del rest[taken.name]

    assemblies = [assembly for weights in packed.values() for assembly in weights.values()]
    for assembly in assemblies:
        assembly.check()
    unused = [] if rounds_inputs else [p.entries.get("input_scale") for a in assemblies for p in a.pieces.values()]
    carried = {entry.name: entry.read() for entry in unused if entry is not None}
    if quantization.dialect is not None:
        carried |= _take_cache_scales(rest)
        _refuse_leftovers(rest, names)
    return Contents(packed, rest, carried)


def _take_cache_scales(rest: dict[str, Entry]) -> dict[str, Tensor]:
    taken = {name: rest.pop(name).read() for name in list(rest) if _CACHE_SCALE.fullmatch(name)}
    if taken:
        logger.warning("nybble does not round the KV cache, so %d scales like %s are unused", len(taken), min(taken))
    return taken


def _refuse_leftovers(rest: dict[str, Entry], names: Names) -> None:
    for name in rest:
        if _MARKS_OF_QUANTIZATION.fullmatch(name) and not names.is_unwanted(name):
            raise CheckpointError(f"{name} belongs to a feature that nybble lacks, or to codes that are missing")
