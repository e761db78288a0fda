"""Activations as operations. A gated one gives `f(a) * b` for the two halves of the last dimension."""

from __future__ import annotations

import torch

from nybble._arguments import check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.functional.activations import ACTIVATIONS, Nonlinearity, activate, nonlinearity
from nybble.pytorch.ops._base import BasicOperation
from nybble.pytorch.support.dtypes import autocast_dtype

Tensor = torch.Tensor


class Activation(BasicOperation):
    function: Nonlinearity
    glu_interleave_size: int | None = None

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> Tensor:
        check_type("input", input, Tensor)
        if (run := self.glu_interleave_size) is not None:
            if input.ndim == 0 or input.shape[-1] % (2 * run):
                raise ShapeError(
                    f"{type(self).__name__}: input has shape {list(input.shape)}, expected the last dimension to be a "
                    f"multiple of twice glu_interleave_size, {run}"
                )
            input = input.unflatten(-1, (input.shape[-1] // (2 * run), 2, run)).transpose(-3, -2).flatten(-3)
        dtype = autocast_dtype(input)
        return activate(input if dtype is None else input.to(dtype), self.function)


class GELU(Activation):
    """The tanh form of GELU. In every activation `cache_quantized_input` is a hint, and does nothing."""

    function = ACTIVATIONS["gelu"]


class QGELU(Activation):
    """`x * sigmoid(1.702 * x)`."""

    function = ACTIVATIONS["qgelu"]


class ReLU(Activation):
    """`max(x, 0)`."""

    function = ACTIVATIONS["relu"]


class SReLU(Activation):
    """`max(x, 0)^2`."""

    function = ACTIVATIONS["srelu"]


class SiLU(Activation):
    """`x * sigmoid(x)`."""

    function = ACTIVATIONS["silu"]


class GLU(Activation):
    """`sigmoid(a) * b`, where `a` is the first half of the last dimension and `b` the second."""

    function = ACTIVATIONS["glu"]


class GEGLU(Activation):
    """`GELU(a) * b`."""

    function = ACTIVATIONS["geglu"]


class QGEGLU(Activation):
    """`QGELU(a) * b`."""

    function = ACTIVATIONS["qgeglu"]


class ReGLU(Activation):
    """`ReLU(a) * b`."""

    function = ACTIVATIONS["reglu"]


class SReGLU(Activation):
    """`SReLU(a) * b`."""

    function = ACTIVATIONS["sreglu"]


class SwiGLU(Activation):
    """`SiLU(a) * b`. With `glu_interleave_size`, the input has runs of that many channels of `a` and `b` in turn."""

    function = ACTIVATIONS["swiglu"]

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__()
        if glu_interleave_size is not None and not (isinstance(glu_interleave_size, int) and glu_interleave_size > 0):
            raise ArgumentError(f"glu_interleave_size is {glu_interleave_size!r}, expected None or 1 or more")
        self.glu_interleave_size = glu_interleave_size


class ClampedSwiGLU(SwiGLU):
    """gpt-oss's gate: `a * sigmoid(alpha * a) * (b + glu_linear_offset)`, once `a` and `abs(b)` are cut to `limit`."""

    def __init__(
        self,
        *,
        limit: float = 7.0,
        alpha: float = 1.702,
        glu_linear_offset: float = 1.0,
        cache_quantized_input: bool = False,
        glu_interleave_size: int | None = None,
    ) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)
        params = {"limit": limit, "alpha": alpha, "glu_linear_offset": glu_linear_offset}
        self.function = nonlinearity("clamped_swiglu", params)


class ScaledSwiGLU(SwiGLU):
    """`SwiGLU`, with each row multiplied by its entry of an extra input, such as a router's probabilities."""

    num_extra_inputs = 1

    def __init__(self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(glu_interleave_size=glu_interleave_size)

    def forward(self, input: Tensor, scales: Tensor) -> Tensor:  # type: ignore[override]
        y = super().forward(input)
        check_type("scales", scales, Tensor)
        if scales.shape != y.shape[:-1]:
            raise ShapeError(f"ScaledSwiGLU: scales has shape {list(scales.shape)}, expected {list(y.shape[:-1])}")
        return (y * scales.unsqueeze(-1)).to(y.dtype)
