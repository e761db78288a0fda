"""Schemes: how a tensor is quantized."""

from __future__ import annotations

import ast
import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from nybble import _core
from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError

FORMATS: tuple[str, ...] = tuple(_core.format_names())
"""The names of the element formats, as `encode` and `Scheme` take them."""

SCHEMES: tuple[str, ...] = tuple(_core.scheme_names())
"""The names of the built-in schemes, as `quantize` and `scheme` take them."""

_WHOLE_BLOCKS = {"tensor": (0, 0), "row": (1, 0)}
_FIELD_TYPES: dict[str, type | tuple[type, ...]] = {
    "block": (str, tuple),
    "scale_max": (int, float),
    "amax_floor": (int, float),
    "hadamard": bool,
}


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How a tensor is quantized. Start from `nybble.scheme(name)` and change fields with `replace`.

    Attributes:
        format: Of the elements: any of `FORMATS` but "e8m0".
        block: What shares a scale: "tensor", "row", (1, N) or (N, N), with N a power of two from 16 to 256.
        scale_format: "float32", "e8m0", "e4m3" or "e4m3fnuz".
        rule: From amax to scale: "exact" or "pow2" (float32); "up", "floor" or "even" (E8M0); "nvfp4" or
            "nvfp4_torchao" (E4M3).
        global_scope: What shares a second scale under the NVFP4 rules: "none", "tensor" or "row".
        scale_max: The scale of the block that holds the global amax. 0 chooses it.
        amax_floor: With float32 scales, a smaller amax counts as this.
        rounding: "nearest" or "stochastic".
        hadamard: Whether each run of 16 goes through the random Hadamard transform first.
        four_over_six: "off", or the error by which NVFP4 chooses between two scales: "mae" or "mse".
    """

    format: str = "e4m3"
    block: str | tuple[int, int] = "tensor"
    scale_format: str = "float32"
    rule: str = "exact"
    global_scope: str = "none"
    scale_max: float = 0.0
    amax_floor: float = 0.0
    rounding: str = "nearest"
    hadamard: bool = False
    four_over_six: str = "off"
    if TYPE_CHECKING:  # set below, and not a field
        native: _core.Scheme = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        fields = dict(vars(self))
        for name, value in fields.items():
            check_type(name, value, _FIELD_TYPES.get(name, str))
        block = _WHOLE_BLOCKS.get(self.block.lower()) if isinstance(self.block, str) else self.block
        if block is None or len(block) != 2 or not all(isinstance(size, int) and 0 <= size < 2**31 for size in block):
            raise ArgumentError(f"block is {self.block!r}, expected 'tensor', 'row', (1, N) or (N, N)")
        native = _core.Scheme(**fields | {"block": block})
        # Equal schemes must compare equal however they were spelt.
        vars(self).update(_fields_of(native), native=native)

    @property
    def block_shape(self) -> tuple[int, int]:
        """The lines and the elements of each line that share a scale, with 0 for all."""
        return _WHOLE_BLOCKS[self.block] if isinstance(self.block, str) else self.block

    @property
    def codes_per_byte(self) -> int:
        """2 for 4-bit elements, else 1."""
        return 2 if self.format == "e2m1" else 1

    def replace(self, **changes: Any) -> Scheme:
        """A copy with some fields changed."""
        if unknown := changes.keys() - {field.name for field in dataclasses.fields(self)}:
            raise ArgumentTypeError(f"a scheme has no field {min(unknown)!r}")
        return dataclasses.replace(self, **changes)

    def on(self, chip: str) -> Scheme:
        """The scheme as `chip` computes it: "gfx942" has FNUZ formats, "gfx950" and "sm_80" on have the OCP ones."""
        check_type("chip", chip, str)
        return from_native(self.native.on(chip))

    def __str__(self) -> str:
        """The name of the nearest built-in scheme, and any fields that differ from it."""

        def changes(name: str) -> list[str]:
            pairs = zip(dataclasses.asdict(self).items(), dataclasses.astuple(_named(name)), strict=True)
            return [f"{field}={own!r}" for (field, own), other in pairs if own != other]

        name = min(SCHEMES, key=lambda name: len(changes(name)))
        return f"{name} with {', '.join(changes(name))}" if changes(name) else name

    def __reduce__(self) -> tuple[type[Scheme], tuple[Any, ...]]:
        return Scheme, dataclasses.astuple(self)


def _fields_of(native: _core.Scheme) -> dict[str, Any]:
    fields = native.fields()
    names = {block: name for name, block in _WHOLE_BLOCKS.items()}
    return fields | {"block": names.get(fields["block"], fields["block"])}


def from_native(native: _core.Scheme) -> Scheme:
    return Scheme(**_fields_of(native))


@functools.lru_cache(maxsize=256)
def from_literal(text: str) -> Scheme:
    """From the `repr` of a tuple of its fields, which is how compiled graphs and saved states name a scheme."""
    return Scheme(*ast.literal_eval(text))


@functools.lru_cache(maxsize=64)
def _named(name: str) -> Scheme:
    return from_native(_core.scheme(name))


def scheme(name: str | Scheme, **changes: Any) -> Scheme:
    """The scheme called `name`, one of `SCHEMES` in any letter case, with `changes` to its fields."""
    check_type("scheme", name, (str, Scheme))
    found = _named(name) if isinstance(name, str) else name
    return found.replace(**changes) if changes else found
