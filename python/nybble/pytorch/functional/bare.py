"""A shortcut to the C++ passes for the commonest eager call: one plain matrix, and no option.

A small layer's time is the interpreter's, and describing such a call in general terms would add a fifth to it.
"""

from __future__ import annotations

from typing import Any

import torch

from nybble import _core
from nybble._arguments import draw_seed
from nybble.pytorch.functional.operands import TYPE_NAMES
from nybble.pytorch.functional.passes import quantized_backward
from nybble.pytorch.runtime.state import Call, LayerState
from nybble.pytorch.support import autograd_state as autograd
from nybble.pytorch.support.operators import refuse_second_derivative

Tensor = torch.Tensor


def forward(
    call: Call, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None, needs_dx: bool, needs_dw: bool
) -> tuple[Tensor, None, list[Tensor], list[Tensor]]:
    plan, scale, history, _ = call
    seed = draw_seed(x) if plan.stochastic_forward else 0
    if bias is not None and x.is_cuda:
        bias = bias.to(dtype)
    name = TYPE_NAMES.get(dtype)
    return _core.linear_forward(
        plan.native, x, None, (weight,), None, bias, None, None, name, needs_dx, needs_dw, seed, scale, history
    )


@autograd.with_direct_backward
class BareLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, how: tuple[LayerState, Call, torch.dtype]) -> Tensor:
        state, call, dtype = how
        needs_dx, needs_dw, needs_db, _ = ctx.needs_input_grad
        y, _, inputs, weights = forward(call, dtype, x, weight, bias, needs_dx, needs_dw)
        ctx.save_for_backward(*inputs, *weights)
        (rows, columns), (row_stride, column_stride) = weight.shape, weight.stride()
        layout = (
            rows, columns, row_stride < column_stride, False,
            TYPE_NAMES[x.dtype], TYPE_NAMES[weight.dtype], TYPE_NAMES[bias.dtype] if needs_db else None, None, None,
        )  # fmt: skip
        ctx.how = state, call, layout, len(inputs)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("this layer")
        state, call, layout, inputs = ctx.how
        saved = ctx.saved_tensors
        dx, db, _, _, dw = quantized_backward(state, call, grad, None, saved[:inputs], saved[inputs:], layout)
        return dx, dw[0] if dw else None, db[0] if db else None, None
