"""The two passes unquantized, with the products and so the bits of `torch.nn.functional.linear`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

import nybble
from nybble._plan import ROLES, Plan
from nybble.pytorch.operands import Layout, Operands, Tokens, matrices_of, rows_of

Tensor = torch.Tensor


def forward(operands: Operands, dtype: torch.dtype) -> Tensor:
    x, tokens, bias = operands.x.to(dtype), operands.tokens, operands.bias
    bias = None if bias is None else bias.to(dtype)
    matrices = matrices_of(operands.weights, tokens)
    if tokens is None:
        return F.linear(x, matrices[0].to(dtype), bias)
    y = x.new_empty((*x.shape[:-1], len(matrices[0])))
    for expert, (rows, matrix, out) in enumerate(zip(rows_of(x, tokens), matrices, rows_of(y, tokens), strict=True)):
        if bias is None:
            torch.mm(rows, matrix.to(dtype).t(), out=out)
        else:
            torch.addmm(bias[expert], rows, matrix.to(dtype).t(), out=out)
    return y


def record_amaxes(operands: Operands, history: Tensor) -> None:
    pairs = zip(rows_of(operands.x, operands.tokens), matrices_of(operands.weights, operands.tokens), strict=True)
    for pair, newest in zip(pairs, history[:, 0].split(len(ROLES)), strict=True):
        for values, amax in zip(pair, newest, strict=False):
            if values.numel():
                amax.copy_(torch.maximum(amax, values.abs().amax()))


def as_multiplied(matrices: Sequence[Tensor], plan: Plan | None, role: str, dtype: torch.dtype) -> list[Tensor]:
    """The inputs or weights as the backward pass is to multiply them."""
    if plan is None or plan.backward_override != "dequantized":
        return [matrix.to(dtype) for matrix in matrices]
    plain = (matrix if type(matrix) in (Tensor, torch.nn.Parameter) else matrix.dequantize() for matrix in matrices)
    return [nybble.quantize(matrix.detach(), plan.schemes[role][0]).dequantize(dtype) for matrix in plain]


def input_gradient(grad: Tensor, matrices: Sequence[Tensor], tokens: Tokens) -> Tensor:
    dx = grad.new_empty((*grad.shape[:-1], matrices[0].shape[1]))
    for rows, matrix, out in zip(rows_of(grad, tokens), matrices, rows_of(dx, tokens), strict=True):
        torch.mm(rows, matrix, out=out)
    return dx


def empty_weight_gradients(like: Tensor, experts: int, layout: Layout) -> list[Tensor]:
    """One for each expert, or one stack."""
    rows, columns, column_major, is_stacked, _, dtype = layout[:6]
    shape = ((experts,) if is_stacked else ()) + ((columns, rows) if column_major else (rows, columns))
    gradients = [like.new_empty(shape, dtype=getattr(torch, dtype or "")) for _ in range(1 if is_stacked else experts)]
    return [gradient.mT for gradient in gradients] if column_major else gradients


def weight_gradient(grad: Tensor, x: Tensor, out: Tensor) -> None:
    if out.dtype == grad.dtype:
        torch.mm(grad.t(), x, out=out)
    else:
        out.copy_(torch.mm(grad.t(), x))
