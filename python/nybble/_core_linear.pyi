# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

from nybble._core import Recipe

def linear_forward(
    recipe: Recipe,
    input: Any,
    weight: Any,
    bias: Any,
    out_dtype: str | None,
    needs_input_grad: bool,
    needs_weight_grad: bool,
    seed: Any,
    multipliers: Any,
    history: Any,
    cached_weight: tuple[Any, Any] | None,
) -> tuple[Any, Any, Any]: ...
def linear_backward(
    recipe: Recipe,
    grad_output: Any,
    saved_input: Any,
    saved_weight: Any,
    in_features: int,
    input_dtype: str,
    weight_dtype: str,
    bias_dtype: str | None,
    column_major_weight_grad: bool,
    seed: Any,
    multipliers: Any,
    history: Any,
) -> tuple[Any, Any, Any]: ...
def quantize_weight(recipe: Recipe, weight: Any, seed: Any, multipliers: Any, history: Any) -> tuple[Any, Any]: ...
def update_scales(recipe: Recipe, layers: Sequence[tuple[Any, Any]], after_backward: bool, /) -> None: ...
