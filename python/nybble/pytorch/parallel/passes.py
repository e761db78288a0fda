"""The two passes of a product that ranks share. Its operands get the codes and scales that one process gives them.

Under sequence parallelism, tokens cross the wire quantized unless a block would span two ranks. A column product saves
only its own tokens, and gathers them again while the backward pass multiplies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nybble import _core
from nybble._arguments import draw_seed, dtype_name
from nybble._plan import ROLES, Plan
from nybble.errors import ArgumentError
from nybble.pytorch.functional import plain_passes
from nybble.pytorch.functional.buffer_sizes import columnwise_nbytes
from nybble.pytorch.functional.operands import (
    Form,
    Gradients,
    Layout,
    Made,
    Operands,
    as_matrix,
    dtype_called,
    matrices_of,
    matrix_shape,
)
from nybble.pytorch.functional.weight_gradients import Products
from nybble.pytorch.parallel import collectives
from nybble.pytorch.parallel.shards import Gathered, Shard, has_whole_blocks, quantize_shards
from nybble.pytorch.parallel.split import Split
from nybble.pytorch.runtime.delayed import update_after_backward
from nybble.pytorch.runtime.state import Call, LayerState
from nybble.pytorch.stored.model_init import gemm_buffer

Tensor = torch.Tensor
Differentiated = tuple[Tensor | None, Tensor | None, Callable[[], Products]]
"""This rank's term of the input's gradient, the bias's gradient, and what gives the operands of the weight's."""


def _crosses_quantized(plan: Plan, role: str, tokens: Any) -> bool:
    rowwise, columnwise = plan.schemes[role]
    return has_whole_blocks(rowwise, False, tokens) and has_whole_blocks(columnwise, True, tokens)


def saved_input_nbytes(split: Split, plan: Plan, x: Tensor) -> Any:
    """For shape functions."""
    scheme, (tokens, columns) = plan.schemes["input"][1], as_matrix(x).shape
    if not split.gathers("input"):
        return columnwise_nbytes(scheme, tokens, columns, x.is_cuda)
    if _crosses_quantized(plan, "input", tokens):
        return columnwise_nbytes(scheme, tokens, columns, False)
    return columnwise_nbytes(scheme, tokens * split.size, columns, x.is_cuda)


class _Quantizer:
    """For the operands of one pass."""

    def __init__(self, split: Split, call: Call, seed: int | Tensor) -> None:
        self.split, self.group, self.call, self.seed = split, split.group, call, seed

    def shard(self, role: str, values: Tensor, rowwise: bool, columnwise: bool) -> Shard:
        """Tokens that cannot cross quantized are gathered here. Others are left in the plain layout, for `whole`."""
        plan, scale, history, _ = self.call
        dimension, for_gemm = self.split.dimension(role), not self.split.gathers(role)
        if not (for_gemm or _crosses_quantized(plan, role, values.shape[:-1].numel())):
            values, dimension, for_gemm = collectives.all_gather(values, self.group)(), None, True
        row = ROLES.index(role)
        delayed = None if scale is None else scale[row], None if history is None else history[row, 0]
        by_rows, by_columns = plan.schemes[role]
        schemes = by_rows if rowwise else None, by_columns if columnwise else None
        return Shard(values, *schemes, dimension, for_gemm, self.seed, self.group.rank() * len(ROLES) + row, delayed)

    def whole(self, shard: Shard, by_rows: Any, by_columns: Any = None) -> list[collectives.Pending]:
        """The two copies of `shard` with the tokens of all ranks. Copies that share their memory cross once."""
        if shard.for_gemm:
            return [lambda: by_rows, lambda: by_columns]
        shape = shard.values.shape[:-1].numel(), shard.values.shape[-1]
        gathered: dict[int, Gathered] = {}

        def start(buffer: Tensor | None, scheme: Any, columnwise: bool) -> Any:
            if buffer is None:
                return None
            if buffer.data_ptr() not in gathered:
                gathered[buffer.data_ptr()] = Gathered(buffer, scheme, shape, columnwise, self.group)
            return gathered[buffer.data_ptr()].for_gemm(columnwise)

        return [start(by_rows, shard.rowwise, False), start(by_columns, shard.columnwise, True)]

    def whole_input(self, saved: Tensor, tokens: int, columns: int) -> collectives.Pending:
        """The column-wise copy of all `tokens`, from what the forward pass saved."""
        plan, own = self.call.plan, tokens // self.split.size
        if self.split.gathers("input") and _crosses_quantized(plan, "input", own):
            return Gathered(saved, plan.schemes["input"][1], (own, columns), True, self.group).for_gemm(True)
        return lambda: saved

    def weight_copies(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        return quantize_shards([self.shard("weight", matrix, True, True)], self.group)[0][:2]


@functools.lru_cache(maxsize=64)
def _includes(amax_group: Any, group: Any) -> bool:
    ranks_of = dist.get_process_group_ranks
    return amax_group is None or set(ranks_of(group)) <= set(ranks_of(amax_group))


def _check_shared_scales(state: LayerState, plan: Plan, split: Split) -> None:
    if not (plan.reduce_amax and _includes(state.delayed and state.delayed.group, split.group)):
        raise ArgumentError(
            "sequence_parallel under delayed scaling needs one scale on all ranks of tp_group: "
            "expected reduce_amax=True, and an amax_reduction_group that includes them"
        )


def _quantized_forward(state: LayerState, call: Call, form: Form, split: Split, operands: Operands) -> Made:
    plan, scale, history, is_recompute = call
    x, weights, bias, _, _, codes, _ = operands
    if plan.history_length and split.outside == "sequence":
        _check_shared_scales(state, plan, split)
    quantizer = _Quantizer(split, call, draw_seed(x) if plan.stochastic_forward else 0)
    saves_weight = form.needs_input_grad and plan.quantizes_backward
    shape = matrix_shape(weights, None)

    shards = [quantizer.shard("input", x, True, form.needs_weight_grad and plan.quantizes_backward)]
    weight: Sequence[Any] = ()
    if codes:
        weight = gemm_buffer(plan, codes[0], form.stored_as or "", shape, columnwise=False), None
    elif form.is_first_microbatch is not None and not (is_recompute and form.is_first_microbatch):
        cache = state.weight_cache
        [weight] = cache.get(plan, operands, form.is_first_microbatch, 0, scale, history, quantizer.weight_copies)
    else:
        shards.append(quantizer.shard("weight", matrices_of(weights, None)[0], True, saves_weight))
        state.weight_cache.recorded_amax |= is_recompute and history is not None
    (by_rows, by_columns, _), *others = quantize_shards(shards, quantizer.group)
    weight = weight or others[0]

    tokens = split.leading_shape(x.shape, "input") if split.mode == "column" else x.shape[:-1]
    if bias is not None and x.is_cuda:
        bias = bias.to(dtype_called(form.out_dtype))
    whole = quantizer.whole(shards[0], by_rows)[0]()
    y = _core.multiply_buffers(plan.native, whole, weight[0], shape, False, bias, (*tokens, shape[0]), form.out_dtype)
    return y, None, [] if by_columns is None else [by_columns], [weight[1]] if saves_weight and not codes else []


def forward(state: LayerState, call: Call | None, form: Form, operands: Operands) -> Made:
    split = Split(*form.split or ())
    split.leading_shape(operands.x.shape, "input")  # so that every rank raises before any communicates
    dtype, bias = dtype_called(form.out_dtype), operands.bias
    if split.mode == "row":
        operands = operands._replace(bias=None)
    if call is not None and call.plan.quantizes:
        made = _quantized_forward(state, call, form, split, operands)
    else:
        if call is not None and call.history is not None:
            plain_passes.record_amaxes(operands, call.history)
        if split.gathers("input"):
            operands = operands._replace(x=collectives.all_gather(operands.x.to(dtype), split.group)())
        made = plain_passes.forward(operands, dtype), None, (), ()
    if split.mode == "column":
        return made
    y = split.reduce(made[0])()
    return y if bias is None else y.add_(bias), *made[1:]


def _quantized_backward(
    state: LayerState, call: Call, form: Form, split: Split, layout: Layout, grad: Tensor, saved: Any
) -> Differentiated:
    plan, (_, inputs, weights) = call.plan, saved
    shape, input_dtype, bias_dtype = layout[:2], layout[4], layout[6]
    leading = split.leading_shape(grad.shape, "gradient") if split.mode == "row" else grad.shape[:-1]
    tokens = torch.Size(leading).numel()
    delayed = state.scales_for_backward(plan, grad.device) if plan.history_length else None
    scaled = Call(plan) if delayed is None else Call(plan, delayed.scale, delayed.amax_history)
    quantizer = _Quantizer(split, scaled, draw_seed(grad) if plan.stochastic_backward else 0)

    shard = quantizer.shard("gradient", grad, bool(weights), bool(inputs))
    if shard.values is grad:
        shards = [shard._replace(row_sum=bias_dtype)]
    else:  # gathered already, and the bias's gradient is that of this rank's tokens
        shards = [shard, Shard(grad, None, None, None, row_sum=bias_dtype)]
    results = quantize_shards(shards, quantizer.group)
    if delayed is not None and not call.is_recompute:
        update_after_backward(delayed)
    by_rows, by_columns = quantizer.whole(shard, *results[0][:2])
    whole_inputs = [quantizer.whole_input(buffer, tokens, shape[1]) for buffer in inputs]

    dx = None
    if weights:
        weight = gemm_buffer(plan, weights[0], form.stored_as, shape, columnwise=True) if form.stored_as else weights[0]
        dx = _core.multiply_buffers(
            plan.native, by_rows(), weight, shape, True, None, (*leading, shape[1]), input_dtype
        )
    return dx, results[-1][2], lambda: Products(plan, [by_columns()], [wait() for wait in whole_inputs], [tokens])


def _as_multiplied(values: Tensor, plan: Plan | None, split: Split, role: str, dtype: torch.dtype) -> Tensor:
    """`plain_passes.as_multiplied` for a shard."""
    if plan is None or plan.backward_override != "dequantized" or not plain_passes.is_plain(values):
        return plain_passes.as_multiplied([values], plan, role, dtype)[0]
    scheme = plan.schemes[role][0]
    [(codes, _, _)] = quantize_shards([Shard(values, scheme, None, split.dimension(role))], split.group)
    return _core.stored_values(codes, scheme.native, values.shape, dtype_name("the gradient", dtype))  # type: ignore[no-any-return]


def _plain_backward(plan: Plan | None, split: Split, layout: Layout, grad: Tensor, saved: Any) -> Differentiated:
    _, inputs, weights = saved
    input_dtype, bias_dtype = layout[4], layout[6]
    db = as_matrix(grad).sum(0).to(dtype_called(bias_dtype)) if bias_dtype else None
    if split.gathers("gradient"):
        grad = collectives.all_gather(grad, split.group)()
    x = _as_multiplied(as_matrix(inputs[0]), plan, split, "input", grad.dtype) if inputs else grad
    pending = collectives.all_gather(x, split.group) if inputs and split.gathers("input") else lambda: x
    dx = None
    if weights:
        matrix = _as_multiplied(matrices_of(weights, None)[0], plan, split, "weight", grad.dtype)
        dx = plain_passes.input_gradient(grad, [matrix], None).to(dtype_called(input_dtype))
    return dx, db, lambda: Products(None, [as_matrix(grad)], [pending()], [grad.shape[:-1].numel()])


def backward(
    state: LayerState,
    call: Call | None,
    form: Form,
    layout: Layout,
    grad: Tensor,
    saved: tuple[Sequence[Tensor], ...],
    targets: Sequence[Tensor],
) -> Gradients:
    """The input's gradient is summed over the ranks while the weight's is computed."""
    split = Split(*form.split or ())
    if call is not None and call.plan.quantizes_backward:
        dx, db, products = _quantized_backward(state, call, form, split, layout, grad, saved)
    else:
        dx, db, products = _plain_backward(None if call is None else call.plan, split, layout, grad, saved)
    summed = split.reduce(dx) if dx is not None and split.mode == "column" else None
    dws: list[Tensor] = []
    if targets:
        state.weight_gradients.take(form, targets, products())
    elif saved[1]:
        dws = plain_passes.empty_weight_gradients(grad, 1, layout)
        products().write(dws, [False], in_float32=False)
    return dx if summed is None else summed(), db, None, None, dws
