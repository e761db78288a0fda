"""Parameters that are stored quantized: `te.quantized_model_init`, and how a layer fills and multiplies them."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble._arguments import check_flags
from nybble._plan import Plan
from nybble.errors import ArgumentError
from nybble.pytorch.stored.store import Store, key_of
from nybble.pytorch.stored.tensor import QuantizedTensor
from nybble.recipe import DelayedScaling, Recipe
from nybble.recipe.recipes import checked_recipe
from nybble.schemes import from_literal

__all__ = ["QuantizedTensor", "fp8_model_init", "quantized_model_init"]

Tensor = torch.Tensor


class _Storage(NamedTuple):
    key: str
    preserves_initial: bool
    initial_amax: float


_storage: contextvars.ContextVar[_Storage | None] = contextvars.ContextVar("nybble_weight_storage", default=None)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers built inside keep each matrix as a `QuantizedTensor`. Biases and norms stay plain.

    Args:
        recipe: By default `Float8CurrentScaling()`. The layers then run under any recipe that quantizes weights in the
            same way, and raise under another.
        preserve_high_precision_init_val: Each weight also keeps its first values on the CPU, for an optimizer's master
            copy: see `QuantizedTensor.get_high_precision_init_val`.
    """
    check_flags(enabled=enabled, preserve_high_precision_init_val=preserve_high_precision_init_val)
    recipe = checked_recipe(recipe)
    preserves = bool(preserve_high_precision_init_val)
    # Delayed scaling's first step casts a plain weight unscaled, so a stored one starts with those codes too.
    amax = float(recipe.fp8_format.value.max_fwd) if isinstance(recipe, DelayedScaling) else 0.0
    token = _storage.set(_Storage(key_of(recipe.schemes()["weight"][0]), preserves, amax) if enabled else None)
    try:
        yield
    finally:
        _storage.reset(token)


def fp8_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> contextlib.AbstractContextManager[None]:
    """The older spelling of `quantized_model_init`."""
    return quantized_model_init(enabled, recipe, preserve_high_precision_init_val)


def stores_quantized() -> bool:
    """Whether an enabled `quantized_model_init` is the innermost one."""
    return _storage.get() is not None


def preserves_initial_values() -> bool:
    """Whether that context has `preserve_high_precision_init_val`."""
    storage = _storage.get()
    return storage is not None and storage.preserves_initial


def matrix_parameter(values: Tensor) -> torch.nn.Parameter:
    """`values` as a parameter: quantized inside `quantized_model_init`, and else as they are."""
    storage = _storage.get()
    if storage is None:
        return values if isinstance(values, torch.nn.Parameter) else torch.nn.Parameter(values)
    weight = QuantizedTensor(Store.zeros(storage.key, values.shape, values.dtype, values.device))
    weight._store.preserves_initial = storage.preserves_initial
    weight._store.initial_amax = storage.initial_amax
    _start_from(weight, values.detach())
    return torch.nn.Parameter(weight, values.requires_grad or not isinstance(values, torch.nn.Parameter))


def initialise(weight: Tensor, method: Callable[[Tensor], object]) -> None:
    """Calls `method` on a plain weight. For a quantized one it fills a plain tensor, which is then rounded once."""
    with torch.no_grad():
        if isinstance(weight, QuantizedTensor):
            values = weight.dequantize()
            method(values)
            _start_from(weight, values)
        else:
            method(weight)


def _start_from(weight: QuantizedTensor, values: Tensor) -> None:
    weight.quantize_(values)
    weight._store.is_rewritten = False
    if weight._store.initial_amax:
        weight.codes.copy_(weight._store.initial_codes(values))
    if weight._store.preserves_initial and not values.is_meta:
        weight._store.initial = values.to("cpu", copy=True)


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, codes: Tensor) -> Tensor:
        return codes.new_empty_strided(weight.shape, [0] * weight.ndim, dtype=weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def parts_of(weight: QuantizedTensor) -> tuple[Tensor, Tensor, str]:
    """For an operator: a stand-in that passes its gradient to `weight`, the stored buffer, and its scheme's key."""
    if not weight.is_whole:
        raise ArgumentError("weight is a view of part of a QuantizedTensor, expected the whole of one")
    codes = weight.codes
    return _StandIn.apply(weight, codes), codes, weight.scheme_key


def gemm_buffer(plan: Plan, codes: Tensor, key: str, shape: Sequence[int], columnwise: bool) -> Tensor:
    """One copy of a stored weight, as `plan`'s products read it. It may be `codes` itself.

    A column-wise copy has the same codes under one scale a tensor or square blocks. Under other schemes it is quantized
    from the row-wise values, so the input's gradient is that of the weight which the forward pass used.
    """
    rowwise, wanted = plan.schemes["weight"][0], plan.schemes["weight"][columnwise]
    if key != key_of(rowwise):
        raise ArgumentError(
            f"the recipe quantizes weights as {rowwise}, but this weight is stored as {from_literal(key)}: "
            "give autocast the recipe that quantized_model_init had"
        )
    return _core.stored_gemm_copy(codes, rowwise.native, shape, wanted.native, columnwise)  # type: ignore[no-any-return]
