"""Norms as operations."""

from __future__ import annotations

import torch

from nybble._arguments import check_eps
from nybble.pytorch.functional.normalize import normalize
from nybble.pytorch.module import norms
from nybble.pytorch.ops._base import BasicOperation, as_weights_type

Tensor = torch.Tensor


class _Norm(norms._Norm, BasicOperation):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(as_weights_type(input, self.weight))


class LayerNorm(_Norm):
    """`te.LayerNorm`, with the same arguments, as an operation."""

    _kind = "layer"
    bias: Tensor


class RMSNorm(_Norm):
    """`te.RMSNorm`, with the same arguments, as an operation."""

    _kind = "rms"


class L2Normalization(BasicOperation):
    """`x / sqrt(sum(x^2) + eps)` over the last dimension. `seq_length` and `micro_batch_size` do nothing."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = check_eps("L2Normalization", eps)

    def forward(self, input: Tensor) -> Tensor:
        return normalize(input, kind="l2", eps=float(self.eps))
