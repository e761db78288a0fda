"""Operations on PyTorch tensors and NumPy arrays. None of them records gradients: layers do that."""

from __future__ import annotations

import dataclasses

from nybble import _core, schemes
from nybble._arguments import Array, check_integer, check_type, dtype_name, refuse_unless, seed_for
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor


def encode(x: Array, format: str, *, saturate: bool = True, rounding: str = "up") -> Array:
    """One uint8 code for each element of `x`, rounded to nearest with ties to even.

    NaN and Inf become the format's own, and raise if it has neither. A finite value past the format's range becomes
    its largest value or, without `saturate`, overflows. `rounding` is for "e8m0" alone: "up", "down" or "nearest".
    """
    check_type("format", format, str)
    check_type("saturate", saturate, bool)
    check_type("rounding", rounding, str)
    return _core.encode(x, format, saturate, rounding)


def decode(codes: Array, format: str) -> Array:
    """The float32 value of each uint8 code."""
    check_type("format", format, str)
    return _core.decode(codes, format)


def amax(x: Array) -> Array:
    """The largest magnitude in `x`, as a float32 scalar. 0 if `x` is empty, NaN if it holds a NaN."""
    return _core.amax(x)


@dataclasses.dataclass
class DelayedScale:
    """The state of delayed scaling for one tensor, which `quantize` and `update` change in place.

    Attributes:
        multiplier: One float32, applied before the cast. Start it at 1.
        history: Float32 amaxes, this step's first. Start them at 0.
    """

    multiplier: Array
    history: Array

    def update(self, format: str, *, algorithm: str = "max", margin: int = 0) -> None:
        """Ends a step: rolls the history, and aims its "max" or "most_recent" amax at the top of `format`."""
        check_type("format", format, str)
        check_type("algorithm", algorithm, str)
        check_integer("margin", margin)
        _core.update_delayed_scale(self.history, self.multiplier, format, algorithm, margin)


def cast_options(x: Array, stochastic: bool, seed: int | None, delayed: DelayedScale | None) -> tuple[Array, ...]:
    """The seed, the multiplier and the amax, as C++ takes them."""
    seed = seed_for(x, seed, stochastic)
    if delayed is None:
        return seed, None, None
    check_type("delayed", delayed, DelayedScale)
    return seed, delayed.multiplier, delayed.history[:1]


def quantize(
    x: Array, scheme: str | Scheme, *, axis: str = "row", seed: int | None = None, delayed: DelayedScale | None = None
) -> QuantizedTensor:
    """Quantizes a float32, bfloat16 or float16 tensor of any strides.

    Args:
        x: Leading dimensions are a stack of matrices.
        scheme: A name or a `Scheme`.
        axis: Whether blocks run along each "row" or each "column".
        seed: Of stochastic rounding. By default it comes from PyTorch's or NumPy's global generator.
        delayed: Takes the scale from earlier steps, and records this step's amax.
    """
    scheme = schemes.scheme(scheme)
    check_type("axis", axis, str)
    options = cast_options(x, scheme.rounding == "stochastic", seed, delayed)
    return QuantizedTensor(scheme, *_core.quantize(x, scheme.native, axis, *options))


def quantize_calibrated(x: Array, scheme: str | Scheme, scale: Array, form: str = "multiplier") -> QuantizedTensor:
    """Quantizes by rows under a scale that was fixed beforehand, as served models do. Larger values saturate.

    Args:
        scheme: "fp8" or "fp8_row", whose scale is given, or "nvfp4", whose global scale is.
        scale: Float32: one value, or one for each row if the scheme's scale is a row's.
        form: Whether `scale` is a "multiplier" of the codes, a "divisor", or the "amax" that it stands for.
    """
    scheme = schemes.scheme(scheme)
    check_type("form", form, str)
    refuse_unless("quantize_calibrated", "the scheme's rounding", scheme.rounding, "nearest")
    return QuantizedTensor(scheme, *_core.quantize_calibrated(x, scheme.native, scale, form))


def quantize_both(
    x: Array,
    rowwise: str | Scheme,
    columnwise: str | Scheme | None = None,
    *,
    seed: int | None = None,
    delayed: DelayedScale | None = None,
) -> tuple[QuantizedTensor, QuantizedTensor]:
    """The row-wise and column-wise copies of `x`, from one pass. Both have the shape of `x`."""
    rowwise = schemes.scheme(rowwise)
    columnwise = rowwise if columnwise is None else schemes.scheme(columnwise)
    options = cast_options(x, "stochastic" in (rowwise.rounding, columnwise.rounding), seed, delayed)
    by_rows, by_columns = _core.quantize_both(x, rowwise.native, columnwise.native, *options)
    return QuantizedTensor(rowwise, *by_rows), QuantizedTensor(columnwise, *by_columns)


def linear(
    a: Array | QuantizedTensor,
    w: Array | QuantizedTensor,
    bias: Array | None = None,
    *,
    out_dtype: object = None,
    narrow_cores: str = "auto",
) -> Array:
    """`a @ w.T + bias`, for `a` of shape [..., K] and `w` of shape [N, K], each plain or quantized.

    No operand is rounded, sums are float32, and the result is rounded once: to `out_dtype`, or else to the type of
    `a` or of its source.

    Args:
        narrow_cores: When a GPU may use its FP8 and FP4 tensor cores, whose partial sums can have fewer bits than
            float32: "auto", "never" or "regroup" (see `nybble.cuda.inexact_elements`). It does nothing on a CPU.
    """
    check_type("narrow_cores", narrow_cores, str)
    name = None if out_dtype is None else dtype_name("out_dtype", out_dtype)
    return _core.linear(a, isinstance(a, QuantizedTensor), w, isinstance(w, QuantizedTensor), bias, name, narrow_cores)
