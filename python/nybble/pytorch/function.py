"""The one function behind every linear layer."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch import _autograd_state as autograd
from nybble.pytorch import compiled
from nybble.pytorch.state import DTYPE_NAMES, Call, LayerState, gradient_layout
from nybble.pytorch.tracing import innermost_traced_key

Tensor = torch.Tensor


class QuantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, how: tuple[LayerState, Call, str | None, bool | None]
    ) -> Tensor:
        state, call, out_dtype, is_first_microbatch = how
        needs = ctx.needs_input_grad
        y, saved_input, saved_weight = state.forward(
            call, x, weight, bias, out_dtype, needs[0], needs[1], is_first_microbatch
        )
        ctx.save_for_backward(saved_input, saved_weight)
        ctx.how = state, call, gradient_layout(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ArgumentError("create_graph=True is not supported: a quantized layer has no second derivative")
        state, call, layout = ctx.how
        return *state.backward(call.plan, call.is_recompute, grad, *ctx.saved_tensors, layout), None


def _output_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    device_type = "cpu" if x.is_cpu else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    dtype = x.dtype
    if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        name, other = ("weight", weight.dtype) if bias is None or weight.dtype != dtype else ("bias", bias.dtype)
        raise ArgumentTypeError(f"linear: input is {dtype} but {name} is {other}; convert one, or use torch.autocast")
    return dtype


def linear(
    state: LayerState, training: bool, x: Tensor, weight: Tensor, bias: Tensor | None, is_first_microbatch: bool | None
) -> Tensor:
    """`x @ weight.T + bias` under the recipe in force, or unquantized if there is none."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"linear: input is a {type(x).__name__}, expected a tensor")
    out_dtype = _output_dtype(x, weight, bias)
    if x.ndim == 0 or x.shape[-1] != weight.shape[-1]:
        raise ShapeError(
            f"linear: input has shape {list(x.shape)}, expected [..., {weight.shape[-1]}] to match the weight"
        )
    grad_enabled = torch.is_grad_enabled()
    if torch.compiler.is_compiling() or autograd.dispatch_mode_count():
        key = innermost_traced_key() if torch.compiler.is_dynamo_compiling() else None
        key = state.plan_key if key is None else key
        if not key:
            return F.linear(x, weight, bias)
        needs = grad_enabled and x.requires_grad, grad_enabled and weight.requires_grad
        y, _, _ = compiled.linear_forward(
            x, weight, bias, state.handle, key, out_dtype, grad_enabled, training, *needs, is_first_microbatch
        )
        return y  # type: ignore[no-any-return]

    call = state.begin(x.device, grad_enabled, training)
    if call is None:
        return F.linear(x, weight, bias)
    name = DTYPE_NAMES.get(out_dtype)  # C++ refuses any other type, and says whose it is
    if grad_enabled:
        return QuantizedLinear.apply(x, weight, bias, (state, call, name, is_first_microbatch))  # type: ignore[no-any-return]
    return state.forward(call, x, weight, bias, name, False, False, is_first_microbatch)[0]
