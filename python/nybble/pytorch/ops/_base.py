"""The kinds of operation."""

from __future__ import annotations

from typing import ClassVar

import torch

from nybble._arguments import check_type
from nybble.pytorch.runtime.state_dict import ExtraStateModule
from nybble.pytorch.support.dtypes import autocast_dtype

Tensor = torch.Tensor


class FusibleOperation(torch.nn.Module):
    """A module that `Sequential` may fuse with its neighbours, and that may take or give more than one tensor."""

    num_extra_inputs: ClassVar[int] = 0
    num_extra_outputs: ClassVar[int] = 0


class BasicOperation(FusibleOperation, ExtraStateModule):
    """An operation that is not made of others."""


class FusedOperation(FusibleOperation):
    """An operation that is its `basic_ops`, one after another."""

    basic_ops: torch.nn.ModuleList


def as_weights_type(x: Tensor, weight: Tensor) -> Tensor:
    """An operation computes in the dtype of its weight, unless `torch.autocast` chooses another."""
    check_type("input", x, Tensor)
    if x.dtype == weight.dtype or autocast_dtype(x) is not None:
        return x
    return x.to(weight.dtype) if x.is_floating_point() else x
