"""Every norm as one differentiable function with an unquantized result."""

from __future__ import annotations

from typing import Any

import torch

from nybble import _core
from nybble._arguments import check_type, dtype_name
from nybble.errors import ShapeError
from nybble.pytorch.support.dtypes import DTYPE_NAMES, autocast_dtype
from nybble.pytorch.support.operators import operator, refuse_second_derivative

Tensor = torch.Tensor

KINDS = {"LayerNorm": "layer", "RMSNorm": "rms", "L2Normalization": "l2"}
"""From Transformer Engine's names to those of `nybble.fused.norm`."""


def _empty_forward(x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    tokens = 1 if x.ndim == 1 else x.flatten(0, -2).shape[0]
    return x.new_empty(x.shape, dtype=getattr(torch, settings[-1])), x.new_empty(tokens, 2, dtype=torch.float32)


@operator(_empty_forward)
def _norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, kind: str, eps: float, zero_centered_gamma: bool, dtype: str
) -> tuple[Tensor, Tensor]:
    outputs, statistics = _core.norm_forward(x, weight, bias, kind, eps, zero_centered_gamma, dtype)
    return outputs[0], statistics


def _empty_backward(grad: Tensor, x: Tensor, *settings: Any) -> list[Tensor]:
    sums = [x.new_empty(x.shape[-1], dtype=getattr(torch, dtype)) for dtype in settings[-2:] if dtype]
    return [x.new_empty(x.shape), *sums]


@operator(_empty_backward)
def _norm_backward(
    grad: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    kind: str,
    zero_centered_gamma: bool,
    weight_dtype: str | None,
    bias_dtype: str | None,
) -> list[Tensor]:
    """The gradient of `x`, and that of each parameter whose dtype is given."""
    found = _core.norm_backward(
        grad, x, statistics, weight, kind, zero_centered_gamma, weight_dtype, bias_dtype, None, None
    )
    return [gradient for gradient in found if gradient is not None]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: tuple[str, float, bool, str]
    ) -> Tensor:
        y, statistics = _norm_forward(x, weight, bias, *settings)
        ctx.save_for_backward(x, statistics, weight)
        _, needs_weight, needs_bias, _ = ctx.needs_input_grad
        weight_dtype = DTYPE_NAMES[weight.dtype] if weight is not None and needs_weight else None
        bias_dtype = DTYPE_NAMES[bias.dtype] if bias is not None and needs_bias else None
        ctx.settings = settings[0], settings[2], weight_dtype, bias_dtype
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a fused norm")
        _, _, weight_dtype, bias_dtype = ctx.settings
        found = _norm_backward(grad, *ctx.saved_tensors, *ctx.settings)
        return found[0], found[1] if weight_dtype else None, found[-1] if bias_dtype else None, None


def normalize(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    kind: str = "layer",
    eps: float = 1e-5,
    zero_centered_gamma: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`nybble.fused.norm` over the last dimension, with gradients.

    The result has the dtype of `torch.autocast` if that is on, else `dtype` if given, else that of `x`.
    """
    check_type("input", x, Tensor)
    if x.ndim == 0 or (weight is not None and weight.shape != x.shape[-1:]):
        features = "features" if weight is None else ", ".join(map(str, weight.shape))
        raise ShapeError(f"norm: input has shape {list(x.shape)}, expected [..., {features}]")
    dtype = autocast_dtype(x) or dtype or x.dtype
    settings = kind, eps, zero_centered_gamma, DTYPE_NAMES.get(dtype) or dtype_name("norm: the result's dtype", dtype)
    if torch.is_grad_enabled():
        return _Normalize.apply(x, weight, bias, settings)  # type: ignore[no-any-return]
    return _norm_forward(x, weight, bias, *settings)[0]
