"""Transformer Engine's activations by name, as one differentiable function with an unquantized result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble._arguments import check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.fused import GateClamp
from nybble.jit.tracing import Function
from nybble.pytorch.support.operators import operator, refuse_second_derivative

Tensor = torch.Tensor


class Nonlinearity(NamedTuple):
    """An activation in the terms of `nybble.fused`.

    `name` may be the key of a `jit.function`. `clamp` is empty, or holds the fields of a `GateClamp`.
    """

    name: str
    gated: bool = False
    clamp: tuple[float, ...] = ()


ACTIVATIONS = {
    "gelu": Nonlinearity("gelu_tanh"),
    "qgelu": Nonlinearity("quick_gelu"),
    "relu": Nonlinearity("relu"),
    "srelu": Nonlinearity("squared_relu"),
    "silu": Nonlinearity("silu"),
    "geglu": Nonlinearity("gelu_tanh", True),
    "qgeglu": Nonlinearity("quick_gelu", True),
    "reglu": Nonlinearity("relu", True),
    "sreglu": Nonlinearity("squared_relu", True),
    "swiglu": Nonlinearity("silu", True),
    "glu": Nonlinearity("sigmoid", True),
    "clamped_swiglu": Nonlinearity("silu", True, tuple(GateClamp())),
}
_CLAMP_KEYS = ("limit", "alpha", "glu_linear_offset")


def _nonlinearity_of(activation: str | Function) -> Nonlinearity:
    check_type("activation", activation, (str, Function))
    if isinstance(activation, Function):
        if activation.arity > 2:
            raise ArgumentError(f"activation is {activation!r}, expected one argument, or two for a gate")
        if activation.arity == 2 and activation.defaults:
            raise ArgumentError(
                f"activation is {activation!r}, whose second argument has a default but would get the second half of "
                "a gate: pass a function of one argument, or drop the default"
            )
        return Nonlinearity(activation.key, activation.arity == 2)
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"activation is {activation!r}, expected one of: {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[activation]


def nonlinearity(activation: str | Function, params: Mapping[str, float] | None = None) -> Nonlinearity:
    """What Transformer Engine means by `activation` and its `activation_params`."""
    found = _nonlinearity_of(activation)
    if not params:
        return found
    check_type("activation_params", params, Mapping)
    keys = _CLAMP_KEYS if found.clamp else ()
    for key, value in params.items():
        if key not in keys:
            raise ArgumentError(f"activation_params has {key!r}, but {activation} takes {', '.join(keys) or 'none'}")
        check_type(f"activation_params[{key!r}]", value, (float, int))
    clamp = tuple(float(params.get(key, default)) for key, default in zip(keys, found.clamp, strict=True))
    return Nonlinearity(found.name, found.gated, clamp)


def _empty_result(x: Tensor, grad: Tensor | None, name: str, gated: bool, clamp: Sequence[float]) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (2 if gated and grad is None else 1)))


@operator(_empty_result)
def _apply_activation(x: Tensor, grad: Tensor | None, name: str, gated: bool, clamp: Sequence[float]) -> Tensor:
    """The forward pass, or with `grad` the backward pass."""
    return _core.apply_activation(x, grad, name, gated, clamp, None)[0]  # type: ignore[no-any-return]


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Nonlinearity) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        return _apply_activation(x, None, *function)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("a fused activation")
        return _apply_activation(ctx.saved_tensors[0], grad, *ctx.function), None


def activate(x: Tensor, function: Nonlinearity) -> Tensor:
    """A gated function gives `f(a) * b` for the two halves of the last dimension."""
    check_type("input", x, Tensor)
    if x.ndim == 0 or (function.gated and x.shape[-1] % 2):
        expected = "an even last dimension for a gate" if x.ndim else "[..., features]"
        raise ShapeError(f"activation: input has shape {list(x.shape)}, expected {expected}")
    if x.requires_grad and torch.is_grad_enabled():
        return _Activate.apply(x, function)  # type: ignore[no-any-return]
    return _apply_activation(x, None, *function)
