"""The table of dialects: what each calls the tensors of a packed weight, and which way its scales point.

All put the even FP4 element in the low bits and keep scales row-major, so codes and scales are nybble's own.
"""

from __future__ import annotations

import dataclasses
import math

import torch

from nybble.errors import CheckpointError
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.schemes import Scheme

Tensor = torch.Tensor


@dataclasses.dataclass(frozen=True)
class Encoding:
    """One way to store a weight. Names follow the module's name and a dot.

    Attributes:
        format: What the dialect's config calls it.
        kind: The formats of the elements and of the scales.
        form: Whether global scales, of the weight and of the input, are a "multiplier" or a "divisor".
        code_bytes: If not 0, a row of codes is cut into runs of that many bytes, in one more dimension.
        aliases: Pairs of a name above and another that some writers use for it.
    """

    dialect: str
    format: str
    kind: tuple[str, str]
    codes: str = "weight"
    scales: str = "weight_scale"
    global_scale: str | None = None
    input_scale: str | None = None
    form: str = "multiplier"
    code_bytes: int = 0
    aliases: tuple[tuple[str, str], ...] = ()


FP8, MXFP8, MXFP4, NVFP4 = ("e4m3", "float32"), ("e4m3", "e8m0"), ("e2m1", "e8m0"), ("e2m1", "e4m3")
COMPRESSED_TENSORS = "compressed-tensors"
_INVERSE = "weight_scale_inv"  # it multiplies, despite its name
_FP8_ALIASES = ((_INVERSE, "scale"), (_INVERSE, "weight_scale"), ("activation_scale", "input_scale"))

ENCODINGS = (
    Encoding(COMPRESSED_TENSORS, "float-quantized", FP8, input_scale="input_scale"),
    Encoding(COMPRESSED_TENSORS, "mxfp8-quantized", MXFP8),
    Encoding(COMPRESSED_TENSORS, "mxfp4-pack-quantized", MXFP4, codes="weight_packed"),
    Encoding(
        COMPRESSED_TENSORS,
        "nvfp4-pack-quantized",
        NVFP4,
        codes="weight_packed",
        global_scale="weight_global_scale",
        input_scale="input_global_scale",
        form="divisor",
    ),
    Encoding("modelopt", "FP8", FP8, input_scale="input_scale"),
    Encoding("modelopt", "MXFP8", MXFP8),
    Encoding("modelopt", "NVFP4", NVFP4, global_scale="weight_scale_2", input_scale="input_scale"),
    Encoding("fp8", "e4m3", FP8, scales=_INVERSE, input_scale="activation_scale", aliases=_FP8_ALIASES),
    Encoding("fp8", "fp4", MXFP4, scales=_INVERSE, aliases=_FP8_ALIASES),
    Encoding("mxfp4", "mxfp4", MXFP4, codes="blocks", scales="scales", code_bytes=16),
    Encoding("quark", "fp8_e4m3", FP8, input_scale="input_scale"),
    Encoding("quark", "fp4", MXFP4),
)


@dataclasses.dataclass(frozen=True)
class Setting:
    """What a config says of one module.

    Attributes:
        is_static: Whether the file holds a calibrated scale for `activations`.
    """

    weights: Scheme
    activations: Scheme | None = None
    is_static: bool = False

    @classmethod
    def of(cls, weight: PackedWeight) -> Setting:
        return cls(weight.values.scheme, weight.activations, weight.input_scale is not None)


def encoding_for(dialect: str, scheme: Scheme) -> Encoding:
    """The row that stores weights of `scheme`."""
    for row in ENCODINGS:
        if row.dialect == dialect and row.kind == (scheme.format, scheme.scale_format) and not scheme.hadamard:
            return row
    raise CheckpointError(f"{dialect} has no format for {scheme}")


def part_shapes(scheme: Scheme, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Of a weight's tensors, where each matrix of a stack has its own scales."""
    *stack, rows, columns = shape
    across, along = scheme.block_shape
    return {
        "codes": (*stack, rows, math.ceil(columns / scheme.codes_per_byte)),
        "scales": (*stack, math.ceil(rows / across) if across else 1, math.ceil(columns / along) if along else 1),
        "global_scale": tuple(stack),
        "input_scale": tuple(stack),
    }


def check_scales(name: str, scales: Tensor, scale_format: str = "float32") -> None:
    """Refuses scales that would make a weight NaN, or silently zero. A single FP8 scale may be 0, for a zero block."""
    if scales.numel() == 0:
        return
    low, high = (bound.item() for bound in torch.aminmax(scales))
    if scale_format == "float32" and not 0 < low <= high < math.inf:
        raise CheckpointError(f"{name} holds {high if low > 0 else low}, expected scales that are finite and positive")
    if scale_format != "float32" and high > (largest := 254 if scale_format == "e8m0" else 0x7E):
        raise CheckpointError(f"{name} holds the code {high:#x}, a NaN or negative scale; expected up to {largest:#x}")


def _in_form(scale: Tensor, form: str, wanted: str, scheme: Scheme) -> Tensor:
    if form != "amax":
        return scale if form == wanted else 1 / scale
    span = torch.full_like(scale, 6 * (scheme.scale_max or (448 if scheme.four_over_six == "off" else 256)))
    return torch.where(scale == 0, 1, span / scale if wanted == "divisor" else scale / span)


def tensors_for(name: str, weight: PackedWeight, dialect: str = COMPRESSED_TENSORS) -> dict[str, Tensor]:
    """The tensors that store one matrix as the module `name`. Invalid scales are refused.

    Codes and block scales stay as they are. A global scale in another form than the dialect's is converted, which can
    change the last bit of a float32 value.
    """
    q = weight.values
    row = encoding_for(dialect, q.scheme)
    if len(q.shape) != 2 or (row.global_scale is not None and getattr(q.stored_global, "numel", int)() != 1):
        raise CheckpointError(f"{name} is {q}, but {dialect} stores one matrix with at most one global scale")
    scales = q.scales.reshape(1) if q.scheme.block == "tensor" else q.scales
    check_scales(f"{name}.{row.scales}", scales, q.scheme.scale_format)
    found = {
        row.codes: q.data.view(torch.float8_e4m3fn) if q.scheme.format == "e4m3" else q.data,
        row.scales: scales.view(torch.float8_e4m3fn) if q.scheme.scale_format == "e4m3" else scales,
    }
    for suffix, scale, form in (
        (row.global_scale, q.stored_global, q.global_form),
        (row.input_scale, weight.input_scale, weight.input_form),
    ):
        if scale is not None:
            if suffix is None:
                raise CheckpointError(f"{name}: {row.format} has no place for a tensor-wide scale")
            found[suffix] = _in_form(scale, form, row.form, q.scheme).reshape(1)
            check_scales(f"{name}.{suffix}", found[suffix])
    return {f"{name}.{suffix}": tensor for suffix, tensor in found.items()}
