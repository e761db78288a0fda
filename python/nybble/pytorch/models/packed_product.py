"""The product of an input with a frozen, packed weight: eager, traced and differentiated."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
from typing import Any

import torch

from nybble import _core
from nybble._matmul import matmul
from nybble.ops import quantize, quantize_calibrated
from nybble.pytorch.support.dtypes import autocast_dtype
from nybble.pytorch.support.operators import operator, refuse_second_derivative
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor

_ROWS_THAT_REPAY_DECODING = 96


@dataclasses.dataclass(frozen=True)
class Description:
    """All of a packed weight but its tensors. An operator takes it as `key`, since it cannot take an object."""

    scheme: Scheme
    shape: tuple[int, ...]
    global_form: str
    activations: Scheme | None
    input_form: str

    def key(self) -> str:
        return repr(dataclasses.astuple(self))

    def meaning(self) -> str:
        """How codes and scales decode, for a `state_dict`. Stored files have this text, so it must not change."""
        scheme, inputs = self.scheme, self.activations
        words = [f"{scheme.format} codes", f"{scheme.scale_format} scales"]
        if scheme.global_scope != "none":
            words.append(f"a global {self.global_form}")
        if scheme.global_scope != "none" and self.global_form == "amax":
            words.append(f"scale_max {scheme.scale_max or (0 if scheme.four_over_six == 'off' else 256):g}")
        if inputs is not None and self.input_form != "multiplier":
            words.append(f"an input {self.input_form}")
        return ", ".join(words + ["hadamard"] * scheme.hadamard)

    def wrap(self, codes: Tensor, scales: Tensor, global_scale: Tensor | None) -> QuantizedTensor:
        return QuantizedTensor(self.scheme, codes, scales, self.shape, "float32", "row", global_scale, self.global_form)

    @functools.cached_property
    def _activations_by_row(self) -> Scheme:
        inputs: Any = self.activations
        return inputs.replace(**{"block" if inputs.global_scope == "none" else "global_scope": "row"})  # type: ignore[no-any-return]

    @functools.cached_property
    def _has_one_input_scale(self) -> bool:
        inputs: Any = self.activations
        return bool(inputs.block == "tensor" or (inputs.global_scope == "tensor" and inputs.block[0] == 1))

    def _joined(self, runs: list[QuantizedTensor]) -> QuantizedTensor:
        """Each expert keeps the scale of its own rows, as in training."""
        data = torch.cat([q.data for q in runs])
        global_scales = [q.stored_global.reshape(1).expand(len(q.data)) for q in runs if q.stored_global is not None]
        return dataclasses.replace(
            runs[0],
            scheme=self._activations_by_row,
            data=data,
            scales=torch.cat([q.scales.expand(len(q.data), -1) for q in runs]),
            shape=(len(data), runs[0].shape[1]),
            stored_global=torch.cat(global_scales) if global_scales else None,
        )

    def rounded(self, x: Tensor, input_scale: Tensor | None, m_splits: Tensor | None) -> Tensor | QuantizedTensor:
        if self.activations is None:
            return x
        if input_scale is None:
            if m_splits is None or not len(x) or not self._has_one_input_scale:
                return quantize(x, self.activations)
            return self._joined([quantize(run, self.activations) for run in x.split(m_splits.tolist()) if len(run)])
        if m_splits is None:
            return quantize_calibrated(x, self.activations, input_scale, self.input_form)
        of_rows = input_scale.repeat_interleave(m_splits.to(x.device), output_size=len(x))
        return quantize_calibrated(x, self._activations_by_row, of_rows, self.input_form)


@functools.cache
def described(key: str) -> Description:
    weights, shape, global_form, inputs, input_form = ast.literal_eval(key)
    return Description(Scheme(*weights), shape, global_form, inputs and Scheme(*inputs), input_form)


def _empty_output(x: Tensor, codes: Tensor, *_: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], codes.shape[-2])


@operator(_empty_output)
def _packed_forward(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor | None,
    input_scale: Tensor | None,
    bias: Tensor | None,
    m_splits: Tensor | None,
    key: str,
) -> Tensor:
    about = described(key)
    weight = about.wrap(codes, scales, global_scale)
    a = about.rounded(x, input_scale, m_splits)
    if m_splits is None:
        return _core.linear(a, a is not x, weight, True, bias, None, "auto")  # type: ignore[no-any-return]
    return matmul(a, weight, bias=bias, group_sizes=m_splits, transpose_b=True)  # type: ignore[no-any-return]


def _empty_input_gradient(grad: Tensor, *others: Any) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], described(others[-1]).shape[-1])


@operator(_empty_input_gradient)
def _packed_backward(
    grad: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor | None, m_splits: Tensor | None, key: str
) -> Tensor:
    weight = described(key).wrap(codes, scales, global_scale)
    rows = math.prod(grad.shape[:-1])
    if grad.is_cpu and grad.dtype == torch.bfloat16 and m_splits is None and rows >= _ROWS_THAT_REPAY_DECODING:
        # Scales vary along this sum, so the exact product would run in float32, at half the speed.
        return matmul(grad, weight.dequantize(grad.dtype))  # type: ignore[no-any-return]
    return matmul(grad, weight, group_sizes=m_splits)  # type: ignore[no-any-return]


def _empty_rows(ids: Tensor, codes: Tensor, *others: Any) -> Tensor:
    return codes.new_empty(*ids.shape, described(others[-1]).shape[-1], dtype=getattr(torch, others[-2]))


@operator(_empty_rows)
def packed_rows(
    ids: Tensor, codes: Tensor, scales: Tensor, global_scale: Tensor | None, dtype: str, key: str
) -> Tensor:
    """An embedding's lookup, which decodes only the rows that are asked for."""
    about, chosen = described(key), ids.flatten()
    scheme, (count, width) = about.scheme, about.shape
    if not len(chosen):
        return _empty_rows(ids, codes, dtype, key)
    codes = codes.index_select(0, chosen)
    if scheme.block == "row":
        scales = scales[chosen]
    elif not isinstance(scheme.block, str):
        across, along = scheme.block
        scheme, scales = scheme.replace(block=(1, along)), scales[chosen // across]
    if global_scale is not None and global_scale.numel() > 1:
        global_scale = global_scale.flatten()[chosen // (count // global_scale.numel())]
    own = dataclasses.replace(about, scheme=scheme, shape=(len(chosen), width)).wrap(codes, scales, global_scale)
    return own.dequantize(dtype).view(*ids.shape, width)  # type: ignore[no-any-return]


def _bias_gradient(grad: Tensor, m_splits: Tensor | None) -> Tensor:
    rows = grad.reshape(-1, grad.shape[-1]).float()
    if m_splits is None:
        return rows.sum(0)
    experts = torch.repeat_interleave(m_splits.to(grad.device), output_size=rows.shape[0])
    return rows.new_zeros(len(m_splits), rows.shape[1]).index_add(0, experts, rows)


class _Product(torch.autograd.Function):
    """It keeps no input and no decoded weight. The gradient passes straight through the rounding of the input."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        _, codes, scales, global_scale, _, _, m_splits, ctx.key = arguments
        ctx.save_for_backward(codes, scales, global_scale, m_splits)
        return _packed_forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("a packed layer")
        codes, scales, global_scale, m_splits = ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _packed_backward(grad, codes, scales, global_scale, m_splits, ctx.key)
        if ctx.needs_input_grad[5]:
            grad_bias = _bias_gradient(grad, m_splits)
        return grad_x, None, None, None, None, grad_bias, None, None


def product(x: Tensor, parts: list[Tensor | None], bias: Tensor | None, m_splits: Tensor | None, key: str) -> Tensor:
    """`x @ weight.T + bias`, or with `m_splits` that for each expert's run of rows.

    Args:
        parts: The codes, the scales, the global scale and the input scale.
    """
    if dtype := autocast_dtype(x):
        x = x.to(dtype)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Product.apply(x, *parts, bias, m_splits, key)  # type: ignore[no-any-return]
    return _packed_forward(x, *parts, bias, m_splits, key)  # type: ignore[arg-type, call-arg]
