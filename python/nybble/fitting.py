"""Quantization of one trained matrix, with a smaller error than `nybble.quantize` gives.

Results are ordinary row-wise `QuantizedTensor`s. The CPU does the work, so every device gets the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from nybble import _core, schemes
from nybble._arguments import Array, check_type, dtype_name, integers_of
from nybble.errors import ArgumentError
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

__all__ = ["fit", "recode"]


def search_helps(scheme: Scheme) -> bool:
    """Whether a search lowers the error enough to be the default. Wider elements hardly mind their scale."""
    return scheme.format == "e2m1" and scheme.scale_format != "float32"


def has_tensor_scale(scheme: Scheme) -> bool:
    """Whether one of the scheme's scales comes from the amax of the whole tensor."""
    return "tensor" in (scheme.block, scheme.global_scope)


def fit(
    x: Array,
    scheme: str | Scheme,
    *,
    search: bool | None = None,
    importance: Array | None = None,
    shared_amax: float = 0.0,
    scale_dtype: object = "float32",
) -> QuantizedTensor:
    """Quantizes `x` along its rows. With `search=False` and nothing else, this is `nybble.quantize`.

    Args:
        search: Tries scales around the usual one of each block, and keeps that with the least squared error. It needs
            E8M0 or E4M3 scales, and is the default for 4-bit elements.
        importance: Float32, one for each column: what the search multiplies that column's squared errors by. The mean
            square of each of a layer's inputs is the usual choice.
        shared_amax: The amax of all the tensors that are to have one global scale, or one scale a tensor, with `x`.
        scale_dtype: Float32 scales are rounded up to values of this type before the codes are made, so that a file can
            store them in it.
    """
    scheme = schemes.scheme(scheme)
    search = search_helps(scheme) if search is None else search
    check_type("search", search, bool)
    check_type("shared_amax", shared_amax, (int, float))
    stored = dtype_name("scale_dtype", scale_dtype)
    return QuantizedTensor(scheme, *_core.fit(x, scheme.native, search, importance, shared_amax, stored))


def recode(
    x: Array, like: QuantizedTensor, *, factors: Array | None = None, order: Sequence[int] | None = None
) -> QuantizedTensor:
    """Quantizes the finite matrix `x` under the scales of `like`, global scale included. Larger values saturate.

    Args:
        factors: GPTQ's error feedback, float32 [columns, columns]. Before column `order[j]` is rounded, it gains
            `factors[j, i]` times the error that is left in column `order[i]`, for each i < j.
        order: Each column once; by default from left to right. The result's columns stay where they were.
    """
    check_type("like", like, QuantizedTensor)
    if factors is None and order is not None:
        raise ArgumentError("recode: order is given, but it means nothing without factors")
    turns = [] if factors is None else integers_of("order", range(like.shape[-1]) if order is None else order)
    return QuantizedTensor(like.scheme, *_core.recode(x, like, factors, turns))
