"""Traced functions as PyTorch operators, for `torch.compile` and the meta device."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from nybble import schemes
from nybble._arguments import dtype_name, seed_for
from nybble.errors import ShapeError
from nybble.jit.tracing.evaluation import evaluate
from nybble.jit.tracing.flat import fixed, flatten, spelled, unflatten
from nybble.jit.tracing.registry import key_at
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor


def _result_of(inputs: Sequence[Any]) -> tuple[torch.Size, str]:
    """The shape and the default type, as C++ chooses them."""
    shape = torch.broadcast_shapes(*[x.shape for x in inputs])
    names = [dtype_name("an argument", x.dtype) for x in inputs if len(x.shape) != 0 or len(shape) == 0]
    return shape, names[0] if names.count(names[0]) == len(names) else "float32"


@torch.library.custom_op("nybble::jit_function", mutates_args=())
def jit_function(
    tensors: list[Tensor], scale_count: int, sizes: list[int], text: str, path: str, dtype: str | None
) -> Tensor:
    return evaluate(key_at(path), unflatten(tensors, scale_count, sizes, text), dtype)  # type: ignore[no-any-return]


@jit_function.register_fake
def _(tensors: list[Tensor], scale_count: int, sizes: list[int], text: str, path: str, dtype: str | None) -> Tensor:
    shape, common = _result_of(unflatten(tensors, scale_count, sizes, text))
    return tensors[0].new_empty(shape, dtype=getattr(torch, dtype or common))


@torch.library.custom_op("nybble::jit_function_quantized", mutates_args=())
def jit_function_quantized(
    tensors: list[Tensor],
    scale_count: int,
    sizes: list[int],
    text: str,
    key: str,
    dtype: str | None,
    scheme: str,
    seed: str,
    drawn_seed: Tensor | None,
) -> list[Tensor]:
    """The codes, the scales, and the global scale if there is one."""
    inputs = unflatten(tensors, scale_count, sizes, text)
    q = evaluate(key, inputs, dtype, schemes.from_literal(scheme), int(seed) if drawn_seed is None else drawn_seed)
    # The results of an operator may not share a buffer.
    return [q.data, *[part.clone() for part in (q.scales, q.stored_global) if part is not None]]


@jit_function_quantized.register_fake
def _(tensors: list[Tensor], scale_count: int, sizes: list[int], text: str, *rest: Any) -> list[Tensor]:
    shape, scheme, like = (
        _result_of(unflatten(tensors, scale_count, sizes, text))[0],
        schemes.from_literal(rest[2]),
        tensors[0],
    )
    if not shape:
        raise ShapeError("quantize: x has shape [], which has no rows")
    across, along = scheme.block_shape
    cols = (shape[-1] + 15) // 16 * 16 if scheme.hadamard else shape[-1]
    rows = shape[-2] if len(shape) > 1 else 1
    blocks = (
        (*shape[:-2], (rows + across - 1) // across, (shape[-1] + along - 1) // along if along else 1)
        if across
        else (1, 1)
    )
    per_byte = scheme.codes_per_byte
    parts = [
        like.new_empty((*shape[:-1], (cols + per_byte - 1) // per_byte), dtype=torch.uint8),
        like.new_empty(blocks, dtype=torch.float32 if scheme.scale_format == "float32" else torch.uint8),
    ]
    if scheme.global_scope != "none":
        lines = (math.prod(shape[:-1]),) if scheme.global_scope == "row" else ()
        parts.append(like.new_empty(lines, dtype=torch.float32))
    return parts


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _scheme_named(name: str) -> Scheme:
    return schemes.scheme(name)


def quantized_result(
    key: str, inputs: Sequence[Any], like: Tensor, dtype: str | None, out_scheme: str | Scheme, seed: int | None
) -> QuantizedTensor:
    scheme = out_scheme if isinstance(out_scheme, Scheme) else _scheme_named(out_scheme)
    chosen = seed_for(like, seed, scheme.rounding == "stochastic")
    seeds = ("", chosen) if isinstance(chosen, Tensor) else (repr(fixed(chosen)), None)  # as text, since it has 64 bits
    tensors, layout = flatten(inputs)
    data, scales, *rest = jit_function_quantized(
        [x.detach() for x in tensors], *layout, key, dtype, spelled(scheme), *seeds
    )
    shape, common = _result_of(inputs)
    form = "amax" if scheme.rule == "nvfp4" else "multiplier"
    return QuantizedTensor(scheme, data, scales, tuple(shape), common, "row", rest[0] if rest else None, form)
