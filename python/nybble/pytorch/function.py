"""The one function behind every linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError, ArgumentTypeError, NybbleError, ShapeError
from nybble.pytorch import _autograd_state as autograd
from nybble.pytorch import compiled, passes
from nybble.pytorch.activations import Nonlinearity, activate
from nybble.pytorch.normalize import normalize
from nybble.pytorch.operands import TYPE_NAMES, Form, Operands, checked_tokens, matrices_of, stand_in_for
from nybble.pytorch.quantized_weight import QuantizedTensor, parts_of
from nybble.pytorch.state import Call, LayerState
from nybble.pytorch.tracing import quantizes_backward

Tensor = torch.Tensor


class Norm(NamedTuple):
    """The arguments of `normalize` that follow its input."""

    weight: Tensor | None
    bias: Tensor | None
    kind: str
    eps: float
    zero_centered_gamma: bool


class Activated(NamedTuple):
    """An activation of `values` that has yet to be computed. Only `linear` can take it, and quantizes as it computes.

    The gradient of `stand_in` is that of the activation's result. The layer that made `values` receives it, and so can
    quantize as it runs the activation's backward pass.
    """

    stand_in: Tensor
    values: Tensor
    activation: Nonlinearity


class _Linear(torch.autograd.Function):
    """Autograd sees the tensors as arguments, while the passes read them from `how`."""

    @staticmethod
    def forward(ctx: Any, how: tuple[LayerState, Call | None, Form, Operands], *_: Tensor | None) -> Any:
        state, call, form, operands = how
        targets = operands.weights if form.accumulates or form.defers else ()
        if form.accumulates:
            state.weight_gradients.expect(form, targets)
        made = passes.forward(state, call, form, operands)
        passes.keep_for_backward(ctx, form, call is not None and call.plan.quantizes_backward, operands, made)
        ctx.how = state, call, form, operands.tokens, targets
        if form.output_activation is None:
            return made[0]
        ctx.mark_non_differentiable(made[0])
        ctx.set_materialize_grads(False)
        return stand_in_for(made[0], form.output_activation), made[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise ArgumentError("create_graph=True is not supported: a quantized layer has no second derivative")
        state, call, form, tokens, targets = ctx.how
        saved, layout = passes.restore(ctx)
        dx, db, norm_weight, norm_bias, dws = passes.backward(state, call, form, layout, grad, saved, tokens, targets)
        return None, dx, db, norm_weight, norm_bias, *passes.for_each_weight(ctx, form, dws, grad)


def _output_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    device_type = "cpu" if x.is_cpu else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    dtype = x.dtype
    if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        name, other = ("weight", weight.dtype) if bias is None or weight.dtype != dtype else ("bias", bias.dtype)
        raise ArgumentTypeError(f"linear: input is {dtype} but {name} is {other}; convert one, or use torch.autocast")
    return dtype


def _check_weights(weights: Sequence[Tensor], m_splits: Sequence[int] | Tensor | None) -> None:
    first = weights[0]
    for weight in weights[1:]:
        if weight.dtype != first.dtype or isinstance(weight, QuantizedTensor) != isinstance(first, QuantizedTensor):
            raise ArgumentTypeError("linear: the weights are of several types, expected all like the first")
    if m_splits is None:
        return
    if not isinstance(m_splits, list | tuple) and not (isinstance(m_splits, Tensor) and m_splits.ndim == 1):
        raise ArgumentTypeError(f"m_splits is {m_splits!r}, expected a list or a vector of row counts")
    experts = len(first) if first.ndim == 3 else len(weights)
    if len(m_splits) != experts:
        raise ShapeError(f"m_splits has {len(m_splits)} entries, expected one for each of {experts} experts")


def _placeholder(weight: Tensor) -> str | None:
    """Megatron-LM wants its hooks on the weight to fire, which takes a gradient of some kind."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    return "zeros" if getattr(weight, "zero_out_wgrad", False) else "empty"


def linear(
    state: LayerState,
    training: bool,
    x: Tensor | Activated,
    weight: Tensor | Sequence[Tensor],
    bias: Tensor | None,
    is_first_microbatch: bool | None = None,
    accumulate: bool = False,
    defer: bool = False,
    m_splits: Sequence[int] | Tensor | None = None,
    norm: Norm | None = None,
    activation: Nonlinearity | None = None,
) -> Any:
    """`activation(norm(x) @ weight.T + bias)` under the recipe in force, or unquantized if there is none.

    The result is a tensor, but with `activation` it may be an `Activated`, and so must go to another call.

    Args:
        weight: A matrix, or the parts that its rows are cut into. With `m_splits`, a matrix for each expert or a stack.
        bias: With `m_splits`, one row for each expert.
        accumulate: Adds the weight's gradient to its `main_grad`.
        defer: Leaves the weight's gradient for `state.weight_gradients.compute_oldest`.
        m_splits: How many rows of `x` each expert takes, in order.
    """
    pending = None
    if not isinstance(x, Tensor):
        if not isinstance(x, Activated):
            raise ArgumentTypeError(f"linear: input is a {type(x).__name__}, expected a tensor")
        x, pending = x.stand_in, x
    weights = (weight,) if isinstance(weight, Tensor) else weight
    first = weights[0]
    out_dtype = _output_dtype(x, first, bias)
    if x.ndim == 0 or x.shape[-1] != first.shape[-1]:
        raise ShapeError(
            f"linear: input has shape {list(x.shape)}, expected [..., {first.shape[-1]}] to match the weight"
        )
    if m_splits is not None or len(weights) > 1:
        _check_weights(weights, m_splits)

    grad_enabled = torch.is_grad_enabled()
    is_traced = torch.compiler.is_compiling() or autograd.dispatch_mode_count() > 0 or x.is_meta
    if is_traced:
        key = state.traced_key()
        has_plan, fuses = bool(key), quantizes_backward(key)
    else:
        call = state.begin(x.device, grad_enabled, training)
        has_plan, fuses = call is not None, call is not None and call.plan.quantizes_backward

    if pending is not None and (norm is not None or not fuses):
        raise NybbleError("linear: an activation that was left for this call needs the same recipe here, and no norm")
    if norm is not None and (not fuses or m_splits is not None):
        x, norm = normalize(x, *norm), None
    needs_weight_grad = grad_enabled and (first.requires_grad or any(other.requires_grad for other in weights))
    accumulate, defer = accumulate and needs_weight_grad, defer and needs_weight_grad
    if not (has_plan or accumulate or defer or m_splits is not None):
        y = F.linear(x, matrices_of(weights, None)[0], bias)
        return y if activation is None else activate(y, activation)

    norm_weight = norm_bias = None
    needs_input_grad = grad_enabled and x.requires_grad
    if norm is not None:
        norm_weight, norm_bias = norm.weight, norm.bias
        needs_input_grad |= grad_enabled and any(part is not None and part.requires_grad for part in norm[:2])
    codes, stored_as = (), None
    if has_plan and isinstance(first, QuantizedTensor):
        weights, codes, stored_as = _stored(weights, m_splits is not None, is_traced and fuses)
    form = Form(
        TYPE_NAMES.get(out_dtype),  # C++ refuses any other type, and says whose it is
        needs_input_grad,
        needs_weight_grad,
        is_first_microbatch,
        None if norm is None else (norm.kind, norm.eps, norm.zero_centered_gamma),
        None if pending is None else tuple(pending.activation),
        tuple(activation) if fuses and activation is not None else None,
        stored_as,
        accumulate,
        defer,
        _placeholder(first) if accumulate else None,
    )
    values = x if pending is None else pending.values

    if is_traced:
        operands = Operands(values, weights, bias, norm_weight, norm_bias, codes, None)
        y = compiled.call(state, key, form, operands, None if pending is None else x, m_splits, training)
    else:
        tokens = None if m_splits is None else checked_tokens(m_splits, x)
        operands = Operands(values, weights, bias, norm_weight, norm_bias, codes, tokens)
        if grad_enabled:
            y = _Linear.apply((state, call, form, operands), x, bias, norm_weight, norm_bias, *weights)
        else:
            y = passes.forward(state, call, form, operands)[0]
            y = y if form.output_activation is None else (stand_in_for(y, form.output_activation), y)
    if activation is None:
        return y
    return Activated(y[0], y[1], activation) if fuses else activate(y, activation)


def _stored(weights: Sequence[Any], is_grouped: bool, wants_stand_ins: bool) -> tuple[Sequence[Tensor], Any, str]:
    """The weights as autograd is to see them, their codes, and the key of their scheme."""
    first = weights[0]
    if first.ndim != 2 or (len(weights) > 1 and not is_grouped):
        raise ArgumentError("linear: weights that are stored quantized must each be one whole matrix")
    if not all(weight.is_whole and weight.scheme_key == first.scheme_key for weight in weights):
        raise ArgumentError("linear: weights that are stored quantized must be whole, and all of one scheme")
    codes = [weight.codes for weight in weights]
    return [parts_of(weight)[0] for weight in weights] if wants_stand_ins else weights, codes, first.scheme_key
