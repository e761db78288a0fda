"""The two passes as PyTorch operators, for `torch.compile`. An absent tensor crosses as an empty uint8 one."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch

from nybble._plan import Plan, plan_for
from nybble.pytorch.functional import passes, plain_passes
from nybble.pytorch.functional.buffer_sizes import columnwise_nbytes, expert_spans, experts_nbytes
from nybble.pytorch.functional.operands import (
    Form,
    Layout,
    Operands,
    as_matrix,
    checked_tokens,
    dtype_called,
    matrix_shape,
    stand_in_for,
)
from nybble.pytorch.parallel.passes import saved_input_nbytes
from nybble.pytorch.parallel.split import Split
from nybble.pytorch.runtime.state import Call, LayerState

Tensor = torch.Tensor

# They keep state in Python, which a replay of the compiler's own CUDA graphs would skip.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def call(
    state: LayerState,
    key: str,
    form: Form,
    operands: Operands,
    stand_in: Tensor | None,
    m_splits: Sequence[int] | Tensor | None,
    training: bool,
) -> Any:
    """What the eager autograd function returns. `stand_in` takes the input's gradient if `operands.x` does not."""
    x, weights, bias, norm_weight, norm_bias, codes, _ = operands
    if m_splits is not None and not isinstance(m_splits, Tensor):
        m_splits = torch.tensor(m_splits, device="cpu")
    goes_around = form.accumulates or form.defers
    if goes_around and form.placeholder is None:
        weights = [weight.detach() for weight in weights]
    anchor = state.anchor if goes_around else None
    y, activated = linear_forward(
        x, stand_in, bias, norm_weight, norm_bias, anchor, list(weights), list(codes), m_splits,
        state.handle, key, _spelled(tuple(form)), torch.is_grad_enabled(), training,
    )[:2]  # fmt: skip
    return y if form.output_activation is None else (activated, y.detach())


def _spelled(value: Any) -> str:
    """`repr`, also of a float that the compiler has made symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return "(" + "".join([_spelled(item) + "," for item in value]) + ")"
    return repr(guard_scalar(value) if isinstance(value, float) else value)


@functools.lru_cache(maxsize=1024)
def _parsed(key: str, form: str) -> tuple[Plan | None, Form]:
    return plan_for(key) if key else None, Form(*ast.literal_eval(form))


def _or_empty(like: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    return [like.new_empty(0, dtype=torch.uint8) if tensor is None else tensor for tensor in tensors]


def _input_room(plan: Plan, x: Tensor, columns: Any, m_splits: Tensor | None) -> Tensor:
    """Shapes may not depend on `m_splits`, so all experts' inputs cross in one buffer that is large enough."""
    scheme, tokens = plan.schemes["input"][1], as_matrix(x).shape[0]
    if m_splits is None:
        return x.new_empty(columnwise_nbytes(scheme, tokens, columns, x.is_cuda), dtype=torch.uint8)
    return x.new_empty(experts_nbytes(scheme, tokens, columns, x.is_cuda, len(m_splits)), dtype=torch.uint8)


def _experts_in(room: Tensor, plan: Plan, tokens: Sequence[int], columns: int) -> list[Tensor]:
    return [room[span] for span in expert_spans(plan.schemes["input"][1], tokens, columns, room.is_cuda)]


@torch.library.custom_op("nybble::linear_forward", mutates_args=(), tags=_TAGS)
def linear_forward(
    x: Tensor,
    stand_in: Tensor | None,
    bias: Tensor | None,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    anchor: Tensor | None,
    weights: list[Tensor],
    codes: list[Tensor],
    m_splits: Tensor | None,
    handle: Tensor,
    key: str,
    form_text: str,
    grad_enabled: bool,
    training: bool,
) -> list[Tensor]:
    """The output, a stand-in for its activation, a norm's statistics, the saved input, and the saved weights."""
    plan, form = _parsed(key, form_text)
    state = LayerState.of(handle, plan)
    tokens = None if m_splits is None else checked_tokens(m_splits, x)
    if form.accumulates:
        state.weight_gradients.expect(form, state.weights())
    how = None if plan is None else state.begin(x.device, grad_enabled, training, plan)
    operands = Operands(x, weights, bias, norm_weight, norm_bias, codes, tokens)
    y, statistics, inputs, saved_weights = passes.forward(state, how, form, operands)

    saved_input = inputs[0] if inputs else None
    if plan is not None and inputs and tokens is not None:
        saved_input = _input_room(plan, x, weights[0].shape[-1], m_splits)
        torch._foreach_copy_(_experts_in(saved_input, plan, tokens, weights[0].shape[-1]), list(inputs))
    if form.is_first_microbatch is not None:  # the compiler may reuse an output's memory, and the cache needs it
        saved_weights = [buffer.clone() for buffer in saved_weights]
    activated = None if form.output_activation is None else stand_in_for(y, form.output_activation)
    return _or_empty(x, y, activated, statistics, saved_input, *saved_weights)


@linear_forward.register_fake
def _(x: Tensor, *arguments: Any) -> list[Tensor]:
    weights, codes, m_splits, _, key, form_text = arguments[5:11]
    plan, form = _parsed(key, form_text)
    rows, columns = matrix_shape(weights, m_splits)
    y = x.new_empty((*_leading_shape(form, x, "input"), rows), dtype=dtype_called(form.out_dtype))
    activated = None if form.output_activation is None else stand_in_for(y, form.output_activation)
    tokens = as_matrix(x).shape[0]
    statistics = None if form.norm is None else x.new_empty(tokens, 2, dtype=torch.float32)
    saved_input, saved_weights = None, []
    if plan is not None and plan.quantizes_backward:
        if form.needs_weight_grad and form.split:
            saved_input = x.new_empty(saved_input_nbytes(Split(*form.split), plan, x), dtype=torch.uint8)
        elif form.needs_weight_grad:
            saved_input = _input_room(plan, x, columns, m_splits)
        if form.needs_input_grad and not codes:
            nbytes = columnwise_nbytes(plan.schemes["weight"][1], rows, columns, x.is_cuda)
            saved_weights = [x.new_empty(nbytes, dtype=torch.uint8) for _ in range(_experts(m_splits))]
    return _or_empty(x, y, activated, statistics, saved_input, *saved_weights)


def _leading_shape(form: Form, operand: Tensor, role: str) -> Sequence[int]:
    return operand.shape[:-1] if form.split is None else Split(*form.split).leading_shape(operand.shape, role)


def _experts(m_splits: Tensor | None) -> int:
    return 1 if m_splits is None else len(m_splits)


_literal = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _layout(rows: int, columns: int, rest: str) -> Layout:
    return rows, columns, *_literal(rest)  # type: ignore[return-value]


@torch.library.custom_op("nybble::linear_backward", mutates_args=(), tags=_TAGS)
def linear_backward(
    grad: Tensor,
    extras: list[Tensor | None],
    inputs: list[Tensor],
    weights: list[Tensor],
    m_splits: Tensor | None,
    handle: Tensor,
    key: str,
    form_text: str,
    rows: int,
    columns: int,
    rest_of_layout: str,
) -> list[Tensor]:
    """The gradients of the input, the bias, the norm's weight and bias, the anchor, and the weights."""
    plan, form = _parsed(key, form_text)
    state = LayerState.of(handle, plan)
    tokens = None if m_splits is None else m_splits.tolist()
    is_quantized = plan is not None and plan.quantizes_backward
    if form.defers:  # these outlive the call, and the compiler may reuse their memory
        grad, inputs = grad if is_quantized else grad.clone(), [saved.clone() for saved in inputs]
    if plan is not None and is_quantized and inputs and tokens is not None:
        inputs = _experts_in(inputs[0], plan, tokens, columns)
    targets = state.weights() if form.accumulates or form.defers else ()
    saved: Any = extras, inputs, weights
    layout = _layout(rows, columns, rest_of_layout)
    how = None if plan is None else Call(plan)
    *first, dws = passes.backward(state, how, form, layout, grad, saved, tokens, targets)
    return _or_empty(grad, *first, handle.new_empty(0, dtype=torch.float32), *dws)


@linear_backward.register_fake
def _(grad: Tensor, extras: Any, inputs: Any, weights: Any, m_splits: Any, handle: Tensor, *rest: Any) -> list[Tensor]:
    _, form = _parsed(*rest[:2])
    layout = _layout(*rest[2:])
    rows, columns, _, _, input_dtype, _, bias_dtype, norm_weight_dtype, norm_bias_dtype = layout

    def empty(dtype: str | None, *shape: int) -> Tensor | None:
        return None if dtype is None else grad.new_empty(shape, dtype=dtype_called(dtype))

    dx = empty(input_dtype, *_leading_shape(form, grad, "gradient"), columns) if weights else None
    if dx is not None and form.norm is not None:
        dx = dx.to(extras[0].dtype)
    db = empty(bias_dtype, rows) if m_splits is None else empty(bias_dtype, len(m_splits), rows)
    dws = []
    if inputs and not (form.accumulates or form.defers):
        dws = plain_passes.empty_weight_gradients(grad, _experts(m_splits), layout)
    norm = empty(norm_weight_dtype, columns), empty(norm_bias_dtype, columns)
    return _or_empty(grad, dx, db, *norm, handle.new_empty(0, dtype=torch.float32), *dws)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, stand_in, bias, norm_weight, norm_bias, anchor, weights, codes, m_splits, handle, key, form_text = inputs[:12]
    plan, form = _parsed(key, form_text)
    y, _, statistics, saved_input, *saved_weights = output
    made = y, statistics, [saved_input] if form.needs_weight_grad else [], saved_weights
    operands = Operands(x, weights, bias, norm_weight, norm_bias, codes, m_splits)
    kept = passes.keep(ctx, form, plan is not None and plan.quantizes_backward, operands, made, (m_splits, handle))
    ctx.how = key, form_text, stand_in is not None, anchor is not None, len(codes), kept


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    key, form_text, has_stand_in, has_anchor, stored, (parts, layout, shapes) = ctx.how
    _, form = _parsed(key, form_text)
    (*extras, m_splits, handle), inputs, weights = passes.restore(ctx, parts)
    grad = grads[0 if form.output_activation is None else 1]
    found = linear_backward(
        grad, extras, list(inputs), list(weights), m_splits, handle, key, form_text, *layout[:2], repr(layout[2:])
    )
    dx, db, norm_weight, norm_bias, anchor = (None if tensor.dtype == torch.uint8 else tensor for tensor in found[:5])
    return (
        *((None, dx) if has_stand_in else (dx, None)),
        db,
        norm_weight,
        norm_bias,
        anchor if has_anchor else None,
        list(passes.for_each_weight(form, layout, shapes, found[5:], grad)),
        [None] * stored,
        *[None] * 6,
    )


linear_forward.register_autograd(_backward, setup_context=_setup_context)
