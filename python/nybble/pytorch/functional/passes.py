"""The two passes of the linear function, and what autograd keeps between them. Eager and compiled calls end here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nybble import _core
from nybble._arguments import draw_seed
from nybble._plan import Plan
from nybble.pytorch.functional import plain_passes
from nybble.pytorch.functional.operands import (
    TYPE_NAMES,
    Form,
    Gradients,
    Layout,
    Made,
    Operands,
    Tokens,
    dtype_called,
    matrices_of,
    matrix_shape,
    rows_of,
)
from nybble.pytorch.functional.weight_gradients import Products
from nybble.pytorch.parallel import passes as parallel_passes
from nybble.pytorch.runtime.delayed import update_after_backward
from nybble.pytorch.runtime.state import Call, LayerState
from nybble.pytorch.stored.model_init import gemm_buffer

Tensor = torch.Tensor
Saved = tuple[Sequence[Tensor], Sequence[Tensor], Sequence[Tensor]]
"""What a norm and an activation need, the inputs, and the weights."""

Kept = tuple[tuple[int, int], Layout, Sequence[torch.Size]]
"""Where the parts of `Saved` meet, the layout, and the weights' shapes."""

MIN_REUSE_TO_REMAKE = 1024
"""Quantizing a value again costs a few percent at most if a product multiplies it by this many others."""


def with_remaking(call: Call, form: Form, operands: Operands) -> tuple[Call, Form]:
    """Has a fused layer keep no quantized copy that is cheap to make again from what stays in memory anyway.

    The copies have the same bits either way. A GPU's products are too fast for this to pay for a weight.
    """
    x, tokens = operands.x, operands.tokens
    if tokens is not None or not form.needs_input_grad or call.plan.stochastic_forward:
        return call, form
    rows = matrix_shape(operands.weights, tokens)[0]
    remakes_input = form.norm is not None and form.needs_weight_grad and rows >= MIN_REUSE_TO_REMAKE
    has_copy = bool(operands.codes) or form.is_first_microbatch is not None
    remakes_weight = x.is_cpu and not has_copy and x.shape[:-1].numel() >= MIN_REUSE_TO_REMAKE
    if not (remakes_input or remakes_weight):
        return call, form
    if call.scale is not None:  # delayed scaling moves it on before the backward pass
        call = call._replace(scale=call.scale.clone())
    return call, form._replace(remakes_input=remakes_input, remakes_weight=remakes_weight)


def forward(state: LayerState, call: Call | None, form: Form, operands: Operands) -> Made:
    if form.split:
        return parallel_passes.forward(state, call, form, operands)
    if call is None or not call.plan.quantizes:
        if call is not None and call.history is not None:
            plain_passes.record_amaxes(operands, call.history)
        return plain_passes.forward(operands, dtype_called(form.out_dtype)), None, (), ()

    plan, scale, history, is_recompute = call
    x, weights, bias, norm_weight, norm_bias, codes, tokens = operands
    out_dtype, needs_input_grad, needs_weight_grad, is_first_microbatch, norm, activation = form[:6]
    needs_input_grad &= plan.quantizes_backward and not form.remakes_weight
    needs_weight_grad &= plan.quantizes_backward and not form.remakes_input
    seed = draw_seed(x) if plan.stochastic_forward else 0
    if bias is not None and x.is_cuda and out_dtype is not None:
        bias = bias.to(dtype_called(out_dtype))  # as `torch.autocast` would, and so that cuBLASLt can add it

    shape = cached = None
    if codes:
        shape = matrix_shape(weights, tokens)
        weights = [gemm_buffer(plan, stored, form.stored_as or "", shape, columnwise=False) for stored in codes]
    # A recompute must leave the cache as later micro-batches found it, so it quantizes a first one's weight anew.
    elif is_first_microbatch is not None and not (is_recompute and is_first_microbatch):
        shape = matrix_shape(weights, tokens)
        pairs = state.weight_cache.get(plan, operands, is_first_microbatch, seed, scale, history)
        weights, cached = zip(*pairs, strict=True)
    else:
        if len(weights) > 1:
            weights = matrices_of(weights, tokens)
        if is_recompute and history is not None:
            state.weight_cache.recorded_amax = True

    made = _core.linear_forward(
        plan.native, x, tokens, weights, shape, bias, norm and (*norm, norm_weight, norm_bias), activation,
        out_dtype, needs_input_grad, needs_weight_grad, seed, scale, history,
    )  # fmt: skip
    return (*made[:3], cached) if cached and needs_input_grad else made


def _gradient_type(parameter: Tensor | None) -> str | None:
    return TYPE_NAMES[parameter.dtype] if parameter is not None and parameter.requires_grad else None


def keep(ctx: Any, form: Form, is_quantized: bool, operands: Operands, made: Made, extras: Any = ()) -> Kept:
    """Saves what the backward pass needs. `extras` come back at the end of the first part of `Saved`."""
    x, weights, bias, norm_weight, norm_bias, codes, tokens = operands
    y, statistics, saved_inputs, saved_weights = made
    if not is_quantized:
        saved_inputs = (x,) if form.needs_weight_grad else ()
        saved_weights = weights if form.needs_input_grad else ()
    elif codes and form.needs_input_grad:
        saved_weights = codes
    elif form.remakes_weight:
        saved_weights = weights
    if form.remakes_input:
        saved_inputs = (norm_bias,)  # type: ignore[assignment]  # the rest of the norm is among the extras
    if form.output_activation:
        extras = (y, *extras)
    input_dtype, norm_dtypes = TYPE_NAMES[x.dtype], (None, None)
    if form.norm and form.needs_input_grad:
        extras = (x, statistics, norm_weight, *extras)
        input_dtype, norm_dtypes = form.out_dtype, (_gradient_type(norm_weight), _gradient_type(norm_bias))  # type: ignore[assignment]
    ctx.save_for_backward(*extras, *saved_inputs, *saved_weights)

    first = weights[0]
    strides = first.stride()
    rows, columns = matrix_shape(weights, tokens)
    is_column_major, is_stack = bool(strides[-2] < strides[-1]), len(strides) == 3
    dtypes = input_dtype, TYPE_NAMES[first.dtype], _gradient_type(bias)
    return (
        (len(extras), len(extras) + len(saved_inputs)),
        (rows, columns, is_column_major, is_stack, *dtypes, *norm_dtypes),
        [weight.shape for weight in weights],
    )


def restore(ctx: Any, parts: tuple[int, int]) -> Saved:
    tensors, (inputs, weights) = ctx.saved_tensors, parts
    return tensors[:inputs], tensors[inputs:weights], tensors[weights:]


def for_each_weight(
    form: Form, layout: Layout, shapes: Sequence[torch.Size], gradients: Sequence[Tensor], grad: Tensor
) -> Sequence[Any]:
    """What autograd gets, in the order of `Operands.weights`."""
    if len(gradients) == len(shapes):
        return gradients
    if gradients:
        return gradients[0].split_with_sizes([shape[0] for shape in shapes])
    if form.placeholder is None:
        return [None] * len(shapes)
    make = grad.new_zeros if form.placeholder == "zeros" else grad.new_empty
    return [make(shape, dtype=dtype_called(layout[5])) for shape in shapes]


def backward(
    state: LayerState,
    call: Call | None,
    form: Form,
    layout: Layout,
    grad: Tensor,
    saved: Saved,
    tokens: Tokens,
    targets: Sequence[Tensor],
) -> Gradients:
    """`targets` are the weights, if their gradients are to go around autograd."""
    if form.split:
        return parallel_passes.backward(state, call, form, layout, grad, saved, targets)
    if call is None or not call.plan.quantizes_backward:
        return _plain_backward(state, None if call is None else call.plan, form, layout, grad, saved, tokens, targets)
    plan = call.plan
    extras, inputs, weights = saved
    if form.stored_as:
        weights = [gemm_buffer(plan, stored, form.stored_as, layout[:2], columnwise=True) for stored in weights]
    elif form.remakes_weight:
        weights = [_core.remake_saved(plan.native, matrices_of(weights, None)[0], None, None, call.scale)]
    if form.norm and form.remakes_input:
        inputs = [
            _core.remake_saved(plan.native, extras[0], (*form.norm, extras[2], inputs[0]), form.out_dtype, call.scale)
        ]
    norm = ((*form.norm, extras[2], None), extras[0], extras[1]) if form.norm and weights else None
    activation = form.output_activation and (form.output_activation, extras[-1])
    dx, biases, norm_weight, norm_bias, dws = quantized_backward(
        state, call, grad, tokens, inputs, weights, layout, bool(targets), norm, activation
    )
    if targets:
        state.weight_gradients.take(form, targets, Products(plan, dws, inputs, tokens or [grad.shape[:-1].numel()]))
        dws = []
    return dx, _bias_gradient(biases, tokens), norm_weight, norm_bias, dws


def quantized_backward(
    state: LayerState,
    call: Call,
    grad: Tensor,
    tokens: Tokens,
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    layout: Layout,
    defers: bool = False,
    norm: tuple[Any, ...] | None = None,
    activation: tuple[Any, ...] | None = None,
) -> tuple[Any, list[Tensor], Any, Any, list[Tensor]]:
    """The C++ pass, with its seed and its scales."""
    plan = call.plan
    seed = draw_seed(grad) if plan.stochastic_backward else 0
    scale = history = None
    if plan.history_length:
        delayed = state.scales_for_backward(plan, grad.device)
        scale, history = delayed.scale, delayed.amax_history
    gradients = _core.linear_backward(
        plan.native, grad, tokens, inputs, weights, layout, defers, norm, activation, seed, scale, history
    )
    if history is not None and not call.is_recompute:
        update_after_backward(delayed)
    return gradients


def _bias_gradient(of_experts: list[Tensor], tokens: Tokens) -> Tensor | None:
    if not of_experts:
        return None
    return of_experts[0] if tokens is None else torch.stack(of_experts)


def _plain_backward(
    state: LayerState,
    plan: Plan | None,
    form: Form,
    layout: Layout,
    grad: Tensor,
    saved: Saved,
    tokens: Tokens,
    targets: Sequence[Tensor],
) -> Gradients:
    _, inputs, weights = saved
    input_dtype, _, bias_dtype = layout[4:7]
    grads = rows_of(grad, tokens)
    dx, dws = None, []
    if weights:
        matrices = plain_passes.as_multiplied(matrices_of(weights, tokens), plan, "weight", grad.dtype)
        dx = plain_passes.input_gradient(grad, matrices, tokens).to(dtype_called(input_dtype))
    if inputs:
        matrices = plain_passes.as_multiplied(rows_of(inputs[0], tokens), plan, "input", grad.dtype)
        products = Products(None, grads, matrices, [len(rows) for rows in grads])
        if targets:
            state.weight_gradients.take(form, targets, products)
        else:
            dws = plain_passes.empty_weight_gradients(grad, len(grads), layout)
            products.write(dws[0].unbind() if dws[0].ndim == 3 else dws, [False] * len(grads), in_float32=False)
    biases = [rows.sum(0).to(dtype_called(bias_dtype)) for rows in grads] if bias_dtype else []
    return dx, _bias_gradient(biases, tokens), None, None, dws
