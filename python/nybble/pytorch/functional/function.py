"""The one function behind every linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError, ArgumentTypeError, NybbleError, ShapeError
from nybble.pytorch.functional import bare, compiled, passes
from nybble.pytorch.functional.activations import Nonlinearity, activate
from nybble.pytorch.functional.normalize import normalize
from nybble.pytorch.functional.operands import TYPE_NAMES, Form, Operands, checked_tokens, matrices_of, stand_in_for
from nybble.pytorch.parallel.dtensor import is_dtensor, sharded_linear
from nybble.pytorch.parallel.split import Split
from nybble.pytorch.runtime.state import Call, LayerState
from nybble.pytorch.runtime.tracing import quantizes_backward
from nybble.pytorch.stored.model_init import QuantizedTensor, parts_of
from nybble.pytorch.support.dtypes import autocast_dtype
from nybble.pytorch.support.operators import is_traced, refuse_second_derivative

Tensor = torch.Tensor
_PLAIN_TYPES = (torch.nn.Parameter, Tensor)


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
        if call is not None and (form.norm or form.input_activation):
            call, form = passes.with_remaking(call, form, operands)
        targets = operands.weights if form.accumulates or form.defers else ()
        if form.accumulates:
            state.weight_gradients.expect(form, targets)
        made = passes.forward(state, call, form, operands)
        kept = passes.keep(ctx, form, call is not None and call.plan.quantizes_backward, operands, made)
        ctx.how = state, call, form, operands.tokens, targets, kept
        if form.output_activation is None:
            return made[0]
        ctx.mark_non_differentiable(made[0])
        ctx.set_materialize_grads(False)
        return stand_in_for(made[0], form.output_activation), made[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("this layer")
        state, call, form, tokens, targets, (parts, layout, shapes) = ctx.how
        saved = passes.restore(ctx, parts)
        dx, db, norm_weight, norm_bias, dws = passes.backward(state, call, form, layout, grad, saved, tokens, targets)
        return None, dx, db, norm_weight, norm_bias, *passes.for_each_weight(form, layout, shapes, dws, grad)


def _checked_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """The output's."""
    if not isinstance(x, Tensor):
        raise ArgumentTypeError(f"linear: input is a {type(x).__name__}, expected a tensor")
    shape, width = x.shape, weight.shape[-1]
    if not shape or shape[-1] != width:
        raise ShapeError(f"linear: input has shape {list(shape)}, expected [..., {width}] to match the weight")
    if dtype := autocast_dtype(x):
        return dtype
    dtype = x.dtype
    if weight.dtype != dtype or (bias is not None and bias.dtype != dtype):
        name, other = ("weight", weight.dtype) if bias is None or weight.dtype != dtype else ("bias", bias.dtype)
        raise ArgumentTypeError(f"linear: input is {dtype} but {name} is {other}; convert one, or use torch.autocast")
    return dtype


def _check_weights(weights: Sequence[Tensor], m_splits: Sequence[int] | Tensor | None) -> None:
    first = weights[0]
    if len({(weight.dtype, isinstance(weight, QuantizedTensor)) for weight in weights}) > 1:
        raise ArgumentTypeError(f"linear: the weights are of several types, expected all like the first, {first.dtype}")
    if m_splits is None:
        return
    if not isinstance(m_splits, (list, tuple)) and not (isinstance(m_splits, Tensor) and m_splits.ndim == 1):
        raise ArgumentTypeError(f"m_splits is {m_splits!r}, expected a list or a vector of row counts")
    experts = len(first) if first.ndim == 3 else len(weights)
    if len(m_splits) != experts:
        raise ShapeError(f"m_splits has {len(m_splits)} entries, expected one for each of {experts} experts")


def _stored(weights: Sequence[Any], is_grouped: bool, wants_stand_ins: bool) -> tuple[Sequence[Tensor], Any, str]:
    """The weights as autograd is to see them, their codes, and the key of their scheme."""
    key = weights[0].scheme_key
    are_whole = all(weight.ndim == 2 and weight.is_whole and weight.scheme_key == key for weight in weights)
    if not are_whole or (len(weights) > 1 and not is_grouped):
        raise ArgumentError("linear: weights that are stored quantized must be whole matrices, all of one scheme")
    codes = [weight.codes for weight in weights]
    return [parts_of(weight)[0] for weight in weights] if wants_stand_ins else weights, codes, key


def _placeholder(weight: Tensor) -> str | None:
    """Megatron-LM wants its hooks on the weight to fire, which takes a gradient of some kind."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    return "zeros" if getattr(weight, "zero_out_wgrad", False) else "empty"


def linear(
    state: LayerState,
    training: bool,
    x: Tensor | Activated,
    weight: Tensor | list[Tensor] | tuple[Tensor, ...],
    bias: Tensor | None,
    is_first_microbatch: bool | None = None,
    accumulate: bool = False,
    defer: bool = False,
    m_splits: Sequence[int] | Tensor | None = None,
    norm: Norm | None = None,
    activation: Nonlinearity | None = None,
    split: Split | None = None,
) -> Any:
    """`activation(norm(x) @ weight.T + bias)` under the recipe in force, or unquantized if there is none.

    The result is a tensor, but with `activation` it may be an `Activated`, and so must go to another call.

    Args:
        weight: A matrix, or the parts that its rows are cut into. With `m_splits`, a matrix for each expert or a stack.
        bias: With `m_splits`, one row for each expert.
        accumulate: Adds the weight's gradient to its `main_grad`.
        defer: Leaves the weight's gradient for `state.weight_gradients.compute_oldest`.
        m_splits: How many rows of `x` each expert takes, in order.
        split: How ranks share a dense product. A norm and an activation then run on their own.
    """
    weights = weight if isinstance(weight, (list, tuple)) else (weight,)
    is_plain = type(weight) in _PLAIN_TYPES
    if not is_plain and is_dtensor(weights[0]):
        is_simple = len(weights) == 1 and m_splits is None and not (accumulate or defer or norm or activation or split)
        return _with_dtensors(is_simple, state, training, x, weights[0], bias, is_first_microbatch)
    is_pending = type(x) is Activated
    inp: Any = x[0] if is_pending else x
    out_dtype = _checked_dtype(inp, weights[0], bias)
    if m_splits is not None or len(weights) > 1:
        _check_weights(weights, m_splits)

    grad_enabled = torch.is_grad_enabled()
    how: Call | str | None  # a tracer gets the key of the plan, and leaves the rest to the operator
    if is_traced(inp):
        how = state.traced_key()
        fuses = quantizes_backward(how)
    else:
        how = state.begin(inp.device, grad_enabled, training)
        fuses = how is not None and how.plan.quantizes_backward
        is_bare = is_plain and not (is_pending or accumulate or defer or norm or activation or split)
        if is_bare and how and fuses and m_splits is None and is_first_microbatch is None and not how.is_recompute:
            if grad_enabled:
                return bare.BareLinear.apply(x, weight, bias, (state, how, out_dtype))
            return bare.forward(how, out_dtype, inp, weights[0], bias, False, False)[0]

    fuses = fuses and split is None
    if is_pending and (norm is not None or not fuses):
        raise NybbleError("linear: an activation that was left for this call needs the same recipe here, and no norm")
    if norm is not None and (not fuses or m_splits is not None):
        x, norm = normalize(inp, *norm), None
    if not how and m_splits is None and split is None and not (grad_enabled and (accumulate or defer)):
        y = F.linear(x, matrices_of(weights, None)[0], bias)  # type: ignore[arg-type]
    else:
        options = out_dtype, is_first_microbatch, accumulate, defer, norm, activation if fuses else None, split
        y = _run(state, how, training, grad_enabled, x, weights, bias, m_splits, options)
    if activation is None:
        return y
    return Activated(y[0], y[1], activation) if fuses else activate(y, activation)


def _with_dtensors(
    is_simple: bool, state: LayerState, training: bool, x: Any, weight: Tensor, bias: Any, is_first: bool | None
) -> Tensor:
    if not is_simple:
        raise ArgumentError(
            "linear: weight is a DTensor, which only a plain linear layer takes. Give other layers a tp_group instead"
        )

    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, split: Split | None) -> Any:
        return linear(state, training, x, weight, bias, is_first, split=split)

    return sharded_linear(x, weight, bias, multiply)


def _run(
    state: LayerState,
    how: Call | str | None,
    training: bool,
    grad_enabled: bool,
    x: Any,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    m_splits: Sequence[int] | Tensor | None,
    options: tuple[torch.dtype, bool | None, bool, bool, Norm | None, Nonlinearity | None, Split | None],
) -> Any:
    """The output, or with an activation a stand-in for its result and the output."""
    out_dtype, is_first_microbatch, accumulate, defer, norm, activation, split = options
    values, first = x, weights[0]
    norm_weight = norm_bias = norm_settings = input_activation = stored_as = placeholder = None
    if type(x) is Activated:
        x, values, input_activation = x
    needs_input_grad = grad_enabled and x.requires_grad
    needs_weight_grad = grad_enabled and (first.requires_grad or _any_trains(weights))
    if norm is not None:
        norm_weight, norm_bias, norm_settings = norm.weight, norm.bias, norm[2:]
        needs_input_grad = needs_input_grad or (grad_enabled and _any_trains(norm[:2]))
    if not needs_weight_grad:
        accumulate = defer = False
    elif accumulate:
        placeholder = _placeholder(first)
    codes = ()
    if how and isinstance(first, QuantizedTensor):
        weights, codes, stored_as = _stored(
            weights, m_splits is not None, isinstance(how, str) and quantizes_backward(how)
        )
    form = Form(
        TYPE_NAMES.get(out_dtype),  # C++ refuses any other type, and says whose it is
        needs_input_grad, needs_weight_grad, is_first_microbatch, norm_settings, input_activation, activation,
        stored_as, accumulate, defer, placeholder, split,
    )  # fmt: skip

    if isinstance(how, str):
        operands = Operands(values, weights, bias, norm_weight, norm_bias, codes, None)
        return compiled.call(state, how, form, operands, None if values is x else x, m_splits, training)
    tokens = None if m_splits is None else checked_tokens(m_splits, x)
    operands = Operands(values, weights, bias, norm_weight, norm_bias, codes, tokens)
    if grad_enabled:
        return _Linear.apply((state, how, form, operands), x, bias, norm_weight, norm_bias, *weights)
    y = passes.forward(state, how, form, operands)[0]
    return y if activation is None else (stand_in_for(y, activation), y)


def _any_trains(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)
