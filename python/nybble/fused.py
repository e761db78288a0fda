"""Norms and activations that quantize their results while those are still in cache or on chip.

They take PyTorch tensors or NumPy arrays of float32, bfloat16 or float16, in any mix and with any strides, and record
no gradients: layers do that. Arithmetic is float32. Each `request` is a `Request`, or a scheme for a row-wise copy
alone, or None for a plain tensor.
"""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from nybble import _core, schemes
from nybble._arguments import Array, check_type, dtype_name
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.jit.tracing import Function
from nybble.ops import DelayedScale, cast_options
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

__all__ = [
    "GateClamp",
    "NormGradients",
    "Outputs",
    "Request",
    "activation",
    "activation_backward",
    "norm",
    "norm_backward",
    "quantize",
]


@dataclasses.dataclass(frozen=True)
class Request:
    """What to make of an operation's values. Quantized copies have the bits of `nybble.quantize` on the plain result.

    Attributes:
        rowwise, columnwise: The scheme of each quantized copy that is wanted.
        plain: Whether to return the values themselves. By default, only if no scheme is given.
        dtype: What the values are rounded to before anything else. By default the input's.
        row_sum: A dtype, to get the sum of the unquantized values over all rows: the gradient of a bias.
        seed, delayed: As in `nybble.quantize`.
    """

    rowwise: str | Scheme | None = None
    columnwise: str | Scheme | None = None
    plain: bool | None = None
    dtype: object = None
    row_sum: object = None
    seed: int | None = None
    delayed: DelayedScale | None = None


class Outputs(NamedTuple):
    """Each is None unless it was requested. The quantized copies are matrices, with one row for each token."""

    plain: Array | None
    rowwise: QuantizedTensor | None
    columnwise: QuantizedTensor | None
    row_sum: Array | None


class NormGradients(NamedTuple):
    """The gradients of a norm's arguments. That of an absent weight or bias is None."""

    input: Array
    weight: Array | None
    bias: Array | None


class GateClamp(NamedTuple):
    """For a gated "silu": gpt-oss's `a sigmoid(alpha a) (b + linear_offset)`, with `a` and |b| capped at `limit`."""

    limit: float = 7.0
    alpha: float = 1.702
    linear_offset: float = 1.0


def _optional_dtype(argument: str, dtype: object) -> str | None:
    return None if dtype is None else dtype_name(argument, dtype)


class _Wanted:
    """A request as C++ takes it, and the way back from C++'s results."""

    def __init__(self, x: Array, request: Request | Scheme | str | None) -> None:
        if not isinstance(request, Request):
            check_type("request", request, (Request, Scheme, str, type(None)))
            request = Request(request)
        check_type("plain", request.plain, (bool, type(None)))
        self.schemes = [
            None if name is None else schemes.scheme(name) for name in (request.rowwise, request.columnwise)
        ]
        given = [scheme for scheme in self.schemes if scheme is not None]
        if request.delayed is not None and not given:
            raise ArgumentError("delayed is given, but neither rowwise nor columnwise is")
        self.native = (
            not given if request.plain is None else request.plain,
            _optional_dtype("dtype", request.dtype),
            *[scheme and scheme.native for scheme in self.schemes],
            _optional_dtype("row_sum", request.row_sum),
            *cast_options(x, any(scheme.rounding == "stochastic" for scheme in given), request.seed, request.delayed),
        )

    def outputs(self, results: tuple[Any, Any, Any, Any]) -> Outputs:
        plain, by_rows, by_columns, row_sum = results
        rowwise, columnwise = self.schemes
        return Outputs(
            plain,
            None if rowwise is None else QuantizedTensor(rowwise, *by_rows),
            None if columnwise is None else QuantizedTensor(columnwise, *by_columns),
            row_sum,
        )


def quantize(x: Array, request: Request | Scheme | str | None) -> Outputs:
    """The outputs of `x` itself: a gradient's quantized copies and its bias gradient, say, from one reading of it."""
    wanted = _Wanted(x, request)
    return wanted.outputs(_core.make_outputs(x, wanted.native))


def norm(
    x: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    request: Request | Scheme | str | None = None,
    *,
    kind: str = "layer",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
) -> tuple[Outputs, Array]:
    """Normalizes the last dimension of `x`, multiplies by `weight` and adds `bias`.

    Args:
        kind: "layer" divides `x - mean` by `sqrt(variance + eps)`. "rms" divides `x` by `sqrt(mean(x^2) + eps)`, and
            "l2" by `sqrt(sum(x^2) + eps)`.
        zero_centered_gamma: Multiplies by `1 + weight`.

    Returns:
        The outputs, and the statistics that `norm_backward` takes: float32 [tokens, 2], each row's mean and factor.
    """
    check_type("kind", kind, str)
    check_type("eps", eps, (float, int))
    check_type("zero_centered_gamma", zero_centered_gamma, bool)
    wanted = _Wanted(x, request)
    results, statistics = _core.norm_forward(x, weight, bias, kind, eps, zero_centered_gamma, wanted.native)
    return wanted.outputs(results), statistics


def norm_backward(
    grad_output: Array,
    x: Array,
    statistics: Array,
    weight: Array | None = None,
    bias: Array | None = None,
    *,
    kind: str = "layer",
    zero_centered_gamma: bool = False,
    extra_grad_output: Array | None = None,
    residual_grad: Array | None = None,
) -> NormGradients:
    """The gradients of `norm`, given its arguments and statistics. Each has the dtype of its argument.

    Args:
        extra_grad_output: Is added to `grad_output`, for a second use of the norm's output.
        residual_grad: Is added to the gradient of `x`, for a second use of `x`.
    """
    check_type("kind", kind, str)
    check_type("zero_centered_gamma", zero_centered_gamma, bool)
    weight_dtype, bias_dtype = (
        None if parameter is None else dtype_name(name, getattr(parameter, "dtype", type(parameter)))
        for name, parameter in (("weight", weight), ("bias", bias))
    )
    settings = kind, zero_centered_gamma, weight_dtype, bias_dtype
    return NormGradients(
        *_core.norm_backward(grad_output, x, statistics, weight, *settings, extra_grad_output, residual_grad)
    )


def _apply(
    x: Array,
    grad: Array | None,
    name: str | Function,
    gated: bool,
    clamp: GateClamp | None,
    request: Request | Scheme | str | None,
) -> Outputs:
    check_type("name", name, (str, Function))
    check_type("gated", gated, bool)
    check_type("clamp", clamp, (GateClamp, type(None)))
    for value in clamp or ():
        check_type("a field of clamp", value, (float, int))
    wanted = _Wanted(x, request)
    name = name.key if isinstance(name, Function) else name
    return wanted.outputs(_core.apply_activation(x, grad, name, gated, clamp or (), wanted.native))


def activation(
    x: Array,
    name: str | Function,
    request: Request | Scheme | str | None = None,
    *,
    gated: bool = False,
    clamp: GateClamp | None = None,
) -> Outputs:
    """Applies an activation function to each element of `x`.

    Args:
        name: "identity", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "squared_relu" or "sigmoid"; or a
            `jit.function`.
        gated: Gives `f(a) * b`, where `a` is the first half of the last dimension and `b` the second. A
            `jit.function` then takes both, and gives `f(a, b)`.
    """
    return _apply(x, None, name, gated, clamp, request)


def activation_backward(
    grad_output: Array,
    x: Array,
    name: str | Function,
    request: Request | Scheme | str | None = None,
    *,
    gated: bool = False,
    clamp: GateClamp | None = None,
) -> Outputs:
    """The gradient of `x` under `activation` with the same arguments."""
    if grad_output is None:
        raise ArgumentTypeError("activation_backward: grad_output is None, expected a tensor")
    return _apply(x, grad_output, name, gated, clamp, request)
