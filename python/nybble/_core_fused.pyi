# Stubs, on their way into _core.pyi.
from collections.abc import Sequence
from typing import Any

_Outputs = tuple[Any, Any, Any, Any]
_Request = str | tuple[Any, ...] | None

def make_outputs(x: Any, request: _Request) -> _Outputs: ...
def apply_activation(
    x: Any, grad_output: Any, name: str, gated: bool, clamp: Sequence[float], request: _Request
) -> _Outputs: ...
def norm_forward(
    x: Any, weight: Any, bias: Any, kind: str, eps: float, zero_centered_gamma: bool, request: _Request
) -> tuple[_Outputs, Any]: ...
def norm_backward(
    grad_output: Any,
    x: Any,
    statistics: Any,
    weight: Any,
    kind: str,
    zero_centered_gamma: bool,
    weight_dtype: str | None,
    bias_dtype: str | None,
    extra_grad_output: Any,
    residual_grad: Any,
) -> tuple[Any, Any, Any]: ...
