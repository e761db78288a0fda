# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

from nybble._core import Recipe

def linear_forward(
    recipe: Recipe,
    input: Any,
    tokens: Sequence[int] | None,
    weights: Sequence[Any],
    quantized_shape: tuple[int, int] | None,
    bias: Any,
    norm: tuple[Any, ...] | None,
    nonlinearity: tuple[Any, ...] | None,
    out_dtype: str | None,
    needs_input_grad: bool,
    needs_weight_grad: bool,
    seed: Any,
    multipliers: Any,
    history: Any,
) -> tuple[Any, Any, list[Any], list[Any]]: ...
def linear_backward(
    recipe: Recipe,
    grad_output: Any,
    tokens: Sequence[int] | None,
    saved_inputs: Sequence[Any],
    saved_weights: Sequence[Any],
    layout: tuple[Any, ...],
    defers: bool,
    norm: tuple[Any, ...] | None,
    activation: tuple[Any, ...] | None,
    seed: Any,
    multipliers: Any,
    history: Any,
) -> tuple[Any, list[Any], Any, Any, list[Any]]: ...
def remake_saved(
    recipe: Recipe, source: Any, norm: tuple[Any, ...] | None, out_dtype: str | None, multipliers: Any
) -> Any: ...
def linear_each(entries: Sequence[tuple[Any, Any, Any, Any]], /) -> None: ...
def weight_gradients(recipe: Recipe | None, entries: Sequence[tuple[Any, Any, int, Any, bool]]) -> None: ...
def quantize_weight(recipe: Recipe, weight: Any, seed: Any, multipliers: Any, history: Any) -> tuple[Any, Any]: ...
def update_scales(recipe: Recipe, layers: Sequence[tuple[Any, Any]], after_backward: bool, /) -> None: ...
