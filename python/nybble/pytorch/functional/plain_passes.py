"""The two passes unquantized. A dense layer has the products, and so the bits, of `torch.nn.functional.linear`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from nybble import _core
from nybble._plan import ROLES, Plan
from nybble.ops import quantize
from nybble.pytorch.functional.operands import Layout, Operands, Tokens, dtype_called, matrices_of, rows_of

Tensor = torch.Tensor
Product = tuple[Tensor, Tensor, Tensor, Tensor | None]
"""`a`, `w`, `out` and `bias`, for `out = a @ w.T + bias`."""


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def multiply_each(products: Sequence[Product]) -> None:
    # On a CPU, PyTorch generates a 16-bit kernel for each new shape, and the experts' shapes change at every step.
    if len(products) > 1 and products[0][0].itemsize == 2 and is_plain(products[0][1]):
        _core.linear_each(products)
        return
    for a, w, out, bias in products:
        if bias is not None:
            torch.addmm(bias, a, w.t(), out=out)
        elif out.dtype == a.dtype:
            torch.mm(a, w.t(), out=out)
        else:
            out.copy_(torch.mm(a, w.t()))


def _as(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return tensors if tensors[0].dtype == dtype else [tensor.to(dtype) for tensor in tensors]


def forward(operands: Operands, dtype: torch.dtype) -> Tensor:
    x, tokens, bias = operands.x.to(dtype), operands.tokens, operands.bias
    bias = None if bias is None else bias.to(dtype)
    matrices = _as(matrices_of(operands.weights, tokens), dtype)
    if tokens is None:
        return F.linear(x, matrices[0], bias)
    y = x.new_empty((*x.shape[:-1], len(matrices[0])))
    biases = [None] * len(tokens) if bias is None else bias.unbind()
    multiply_each(list(zip(rows_of(x, tokens), matrices, rows_of(y, tokens), biases, strict=True)))
    return y


def record_amaxes(operands: Operands, history: Tensor) -> None:
    pairs = zip(rows_of(operands.x, operands.tokens), matrices_of(operands.weights, operands.tokens), strict=True)
    for pair, newest in zip(pairs, history[:, 0].split(len(ROLES)), strict=True):
        for values, amax in zip(pair, newest, strict=False):
            if values.numel():
                amax.copy_(torch.maximum(amax, values.abs().amax()))


def as_multiplied(matrices: Sequence[Tensor], plan: Plan | None, role: str, dtype: torch.dtype) -> Sequence[Tensor]:
    """The inputs or weights as the backward pass is to multiply them."""
    if plan is None or plan.backward_override != "dequantized":
        return _as(matrices, dtype)
    return [
        quantize(matrix.detach(), plan.schemes[role][0]).dequantize(dtype)
        if is_plain(matrix)
        else matrix.dequantize().to(dtype)
        for matrix in matrices
    ]


def input_gradient(grad: Tensor, matrices: Sequence[Tensor], tokens: Tokens) -> Tensor:
    dx = grad.new_empty((*grad.shape[:-1], matrices[0].shape[1]))
    every = zip(rows_of(grad, tokens), matrices, rows_of(dx, tokens), strict=True)
    multiply_each([(rows, matrix.t(), out, None) for rows, matrix, out in every])
    return dx


def empty_weight_gradients(like: Tensor, experts: int, layout: Layout) -> list[Tensor]:
    """One for each expert, or one stack."""
    rows, columns, column_major, is_stacked, _, dtype = layout[:6]
    shape = ((experts,) if is_stacked else ()) + ((columns, rows) if column_major else (rows, columns))
    gradients = [like.new_empty(shape, dtype=dtype_called(dtype)) for _ in range(1 if is_stacked else experts)]
    return [gradient.mT for gradient in gradients] if column_major else gradients
