"""Plain and quantized arguments as tensors, sizes and text, which is what autograd and operators can hold."""

from __future__ import annotations

import ast
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from nybble.schemes import Scheme, from_literal
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor

Layout: TypeAlias = tuple[int, list[int], str]
"""How many tensors are scales and come first, the sizes of the quantized arguments, and all else about those."""

_SCHEME_FIELDS = tuple(field.name for field in dataclasses.fields(Scheme))


def fixed(value: Any) -> Any:
    """`value`, without the symbols that the compiler may have put in the place of its numbers."""
    if isinstance(value, tuple):
        return tuple(fixed(item) for item in value)
    if not (torch.compiler.is_compiling() and isinstance(value, (int, float))):
        return value
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def spelled(scheme: Scheme) -> str:
    return repr(fixed(tuple(getattr(scheme, name) for name in _SCHEME_FIELDS)))


@functools.lru_cache(maxsize=256)
def _described(text: str) -> tuple[Any, ...]:
    return ast.literal_eval(f"({text})")  # type: ignore[no-any-return]


def flatten(inputs: Sequence[Tensor | QuantizedTensor]) -> tuple[list[Tensor], Layout]:
    """The scales, and then a tensor for each argument. More plain arguments can be appended."""
    scales, tensors, sizes, text = [], [], [], ""
    for position, x in enumerate(inputs):
        if isinstance(x, QuantizedTensor):
            parts = [x.scales] if x.stored_global is None else [x.scales, x.stored_global]
            scales += [part.detach() for part in parts]
            sizes += list(x.shape)
            text += f"{(position, spelled(x.scheme), len(x.shape), len(parts), x.dtype, x.axis, x.global_form)!r},"
        tensors.append(x.data if isinstance(x, QuantizedTensor) else x)
    return scales + tensors, (len(scales), sizes, text)


def unflatten(tensors: Sequence[Tensor], scale_count: int, sizes: Sequence[int], text: str) -> list[Any]:
    inputs: list[Any] = list(tensors[scale_count:])
    for position, scheme, rank, parts, dtype, axis, form in _described(text):
        stored_global = tensors[1] if parts == 2 else None
        inputs[position] = QuantizedTensor(
            from_literal(scheme), inputs[position], tensors[0], tuple(sizes[:rank]), dtype, axis, stored_global, form
        )
        tensors, sizes = tensors[parts:], sizes[rank:]
    return inputs
