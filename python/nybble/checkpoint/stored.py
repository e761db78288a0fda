"""One packed weight as a file holds it: found, checked, read in nybble's form, and put back in the file's."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping

import torch

from nybble import ops
from nybble.checkpoint import fnuz
from nybble.checkpoint.encodings import Encoding, Setting, check_scales, encoding_for, part_shapes
from nybble.checkpoint.reader import Entry
from nybble.errors import CheckpointError
from nybble.schemes import Scheme

Tensor = torch.Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_CODE_DTYPES = {
    "e4m3": (torch.float8_e4m3fn,),
    "e2m1": (torch.uint8, torch.int8),
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
}
_MATRIX = re.compile(r"(.+)\.weight(_packed)?")
_STACK = re.compile(r"(.+\.(?:gate_up|up|down)_proj)(_blocks|_packed|_weight_packed)?")


def stem_of(entry: Entry) -> tuple[str, bool] | None:
    """If the entry holds codes: the name of its module or its stack of experts, and whether it is such a stack."""
    for pattern in (_MATRIX, _STACK):
        if (found := pattern.fullmatch(entry.name)) and (found[2] or entry.dtype not in _FLOATS):
            return found[1], pattern is _STACK
    return None


def _spellings(stem: str, is_stack: bool, row: Encoding, suffix: str) -> list[str]:
    suffixes = [suffix, *(alias for name, alias in row.aliases if name == suffix)]
    if not is_stack:
        return [f"{stem}.{suffix}" for suffix in suffixes]
    short = [stem + suffix.removeprefix("weight") for suffix in suffixes if suffix.startswith("weight")]
    return [f"{stem}_{suffix}" for suffix in suffixes] + short


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """A matrix, or a stack of them under one name.

    Attributes:
        shape: Of the values, with outputs before inputs.
        is_transposed: Whether the file has the inputs first.
        entries: By the names in `PARTS`.
        to_fnuz: Whether the model holds it in AMD's formats.
    """

    stem: str
    row: Encoding
    setting: Setting
    shape: tuple[int, ...]
    is_transposed: bool
    entries: dict[str, Entry]
    to_fnuz: bool

    @classmethod
    def find(
        cls,
        tensors: Mapping[str, Entry],
        stem: str,
        dialect: str,
        setting: Setting,
        shape: tuple[int, ...],
        *,
        is_transposed: bool,
        to_fnuz: bool,
    ) -> StoredWeight:
        """Checks names, types and shapes. It leaves a missing input scale to the caller, who may not need one."""
        row = encoding_for(dialect, setting.weights)
        entries = {}
        for part in ("codes", "scales", "global_scale", "input_scale"):
            if (suffix := getattr(row, part)) is not None:
                names = _spellings(stem, len(shape) == 3, row, suffix)
                if name := next((name for name in names if name in tensors), None):
                    entries[part] = tensors[name]
                elif part != "input_scale":
                    raise CheckpointError(f"{names[0]} is missing, which {dialect}'s {row.format} needs")
        stored = cls(stem, row, setting, shape, is_transposed and not row.code_bytes, entries, to_fnuz)
        for part, entry in entries.items():
            stored._check(part, entry)
        return stored

    def _scheme(self, part: str) -> Scheme:
        return (part == "input_scale" and self.setting.activations) or self.setting.weights

    def _format(self, part: str) -> str:
        return {"codes": self.setting.weights.format, "scales": self.setting.weights.scale_format}.get(part, "float32")

    def _is_single(self, part: str) -> bool:
        """Whether each matrix has one value."""
        return part.endswith("_scale") or (part == "scales" and self.setting.weights.block == "tensor")

    def _file_shape(self, part: str) -> tuple[int, ...]:
        shape = part_shapes(self.setting.weights, self.shape)[part]
        return (*shape[:-2], shape[-1], shape[-2]) if self.is_transposed and len(shape) > 1 else shape

    def _check(self, part: str, entry: Entry) -> None:
        dtypes = _CODE_DTYPES.get(self._format(part), _FLOATS)
        if (part, self.row.dialect, dtypes) == ("scales", "fp8", _FLOATS):
            dtypes += _CODE_DTYPES["e8m0"]
        if entry.dtype not in dtypes:
            raise CheckpointError(f"{entry.name} is {entry.dtype}, expected {' or '.join(map(str, dtypes))}")
        expected = self._file_shape(part)
        if part == "codes" and self.row.code_bytes:
            expected = (*expected[:-1], math.ceil(expected[-1] / self.row.code_bytes), self.row.code_bytes)
        fits = entry.shape == expected or (self._is_single(part) and math.prod(entry.shape) == 1)
        if part != "codes" and len(entry.shape) != len(expected):  # writers differ in their dimensions of size 1
            fits |= [n for n in entry.shape if n != 1] == [n for n in expected if n != 1]
        if not fits:
            raise CheckpointError(
                f"{entry.name} has shape {list(entry.shape)}, expected {list(expected)} for a weight of "
                f"{list(self.shape)} in {self.row.dialect}'s {self.row.format}"
            )

    def _converted(self, part: str, x: Tensor, back: bool = False) -> Tensor:
        return fnuz.convert(part, x, self._scheme(part), self.row.form, back=back) if self.to_fnuz else x

    def read(self, part: str) -> Tensor:
        """In the shape that `part_shapes` gives, as uint8 or float32. It may be a view with any strides."""
        entry, format = self.entries[part], self._format(part)
        x = entry.read()
        if x.dtype in _FLOATS:
            x = x.float()
        else:
            x = ops.decode(x.view(torch.uint8), "e8m0") if format == "float32" else x.view(torch.uint8)
        if part != "codes":
            check_scales(entry.name, x, format)
            if format == "e4m3" and not x.any() and (self.entries["codes"].read().view(torch.uint8) & 0x77).any():
                raise CheckpointError(f"{entry.name} is all 0, but the codes that it scales are not")
        shape = self._file_shape(part)
        x = x.reshape(()).expand(shape) if x.numel() == 1 else x.reshape(shape)
        return self._converted(part, x.mT if self.is_transposed and x.ndim > 1 else x)

    def read_into(self, part: str, out: Tensor) -> None:
        """Codes that need no change go straight there, since temporary copies would stay in the heap."""
        if part == "codes" and not (self.is_transposed or self.to_fnuz):
            self.entries[part].read_into(out)
        else:
            out.copy_(self.read(part))

    def as_stored(self, part: str, x: Tensor) -> Tensor:
        """Undoes `read`."""
        entry = self.entries[part]
        x = self._converted(part, x.mT if self.is_transposed and x.ndim > 1 else x, back=True)
        if x.dtype == torch.float32 and entry.dtype not in _FLOATS:
            x = ops.encode(x, "e8m0")
        x = x.view(entry.dtype) if x.dtype == torch.uint8 else x.to(entry.dtype)
        return (x.flatten()[0] if math.prod(entry.shape) == 1 else x).reshape(entry.shape)
