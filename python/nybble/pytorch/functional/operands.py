"""A call of the linear function, as the values that its passes take. Eager and compiled calls build the same ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nybble._arguments import integers_of
from nybble.errors import ArgumentTypeError, ShapeError
from nybble.pytorch.support.dtypes import DTYPE_NAMES

Tensor = torch.Tensor
Tokens = Sequence[int] | None
"""The rows of each expert, or None in a dense product."""

TYPE_NAMES = DTYPE_NAMES | {torch.float64: "float64"}


class Form(NamedTuple):
    """All but the tensors and the recipe, in literals, so that an operator can take it as a string."""

    out_dtype: str | None
    needs_input_grad: bool  # of what the weight multiplies, which a norm's parameters need too
    needs_weight_grad: bool
    is_first_microbatch: bool | None
    norm: tuple[str, float, bool] | None  # its kind, eps and zero_centered_gamma
    input_activation: tuple[Any, ...] | None  # the fields of a Nonlinearity
    output_activation: tuple[Any, ...] | None
    stored_as: str | None  # the key of the scheme of `Operands.codes`
    accumulates: bool  # the weight gradient goes to `main_grad`
    defers: bool  # it waits for `backward_dw`
    placeholder: str | None  # "empty" or "zeros", if autograd gets such a gradient for the weight instead
    split: tuple[Any, ...] | None  # the fields of a Split, if ranks share the product
    remakes_input: bool = False  # the backward pass quantizes it again, so that no copy is kept
    remakes_weight: bool = False


class Operands(NamedTuple):
    """A dense product's `weights` are the rows of one matrix. A grouped one's are its experts', or their stack."""

    x: Tensor
    weights: Sequence[Tensor]
    bias: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    codes: Sequence[Tensor]  # of weights that are stored quantized
    tokens: Tokens


Made = tuple[Tensor, Tensor | None, Sequence[Tensor], Sequence[Tensor]]
"""A forward pass's output, a norm's statistics, and each expert's column-wise input and weight if they are needed."""

Layout = tuple[int, int, bool, bool, str | None, str | None, str | None, str | None, str | None]
"""A matrix's rows and columns; whether it is column-major and whether in a stack; and the types of the gradients of
what it multiplies, itself, the bias and the norm's weight and bias."""

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Sequence[Tensor]]
"""Of the input, the bias, the norm's weight and bias, and each matrix or the stack."""


def dtype_called(name: str | None) -> torch.dtype:
    if name is None:
        raise ArgumentTypeError("linear: the input is not floating-point, expected float32, bfloat16 or float16")
    return getattr(torch, name)  # type: ignore[no-any-return]


def checked_tokens(m_splits: Sequence[int] | Tensor, x: Tensor) -> list[int]:
    tokens = integers_of("m_splits", m_splits)
    rows = x.shape[:-1].numel()
    if sum(tokens) != rows or min(tokens, default=0) < 0:
        raise ShapeError(f"m_splits is {tokens}, expected counts of 0 or more that add up to the input's {rows} rows")
    return tokens


def matrices_of(weights: Sequence[Tensor], tokens: Tokens) -> Sequence[Tensor]:
    """One for each expert."""
    if tokens is None:
        return weights if len(weights) == 1 else [torch.cat(tuple(weights))]
    return weights[0].unbind() if weights[0].ndim == 3 else weights


def matrix_shape(weights: Sequence[Tensor], tokens: object) -> tuple[int, int]:
    shape = weights[0].shape
    return shape[-2] if tokens is not None or len(weights) == 1 else sum(len(part) for part in weights), shape[-1]


def as_matrix(x: Tensor) -> Tensor:
    return x.unsqueeze(0) if x.ndim == 1 else x.flatten(0, -2)


def rows_of(x: Tensor, tokens: Tokens) -> Sequence[Tensor]:
    """Each expert's, as a matrix."""
    return (as_matrix(x),) if tokens is None else as_matrix(x).split_with_sizes(tokens)


def stand_in_for(y: Tensor, activation: tuple[Any, ...]) -> Tensor:
    """Has no values, but the shape of the activation of `y`, and so takes its gradient."""
    shape = (*y.shape[:-1], y.shape[-1] // (2 if activation[1] else 1))
    return y.new_empty_strided(shape, (0,) * len(shape))
