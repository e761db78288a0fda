"""Checks and small helpers that the attention layers share."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.support.operators import is_traced

Tensor = torch.Tensor

LAYOUTS = ("sbhd", "bshd", "thd")


def dropout_mask(like: Tensor, probability: float, generator: torch.Generator | None = None) -> tuple[Tensor, float]:
    """Which elements to keep, and the factor that preserves their mean. The probability is rounded to 16 bits.

    One random integer decides four elements. On a CPU that is six times as fast as `bernoulli_`.
    """
    dropped = round(probability * 2**16)
    if dropped == 2**16:
        return like.new_zeros(like.shape, dtype=torch.bool), 0.0
    words = like.new_empty((like.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None, generator=generator)
    return words.view(torch.int16)[: like.numel()].view(like.shape) >= dropped - 2**15, 2**16 / (2**16 - dropped)


def check_device(name: str, tensor: Tensor, device: torch.device) -> None:
    check_type(name, tensor, Tensor)
    if tensor.device != device:
        raise ArgumentError(f"{name} is on device {tensor.device}, expected {device}")


def check_holds(condition: Tensor, message: str) -> None:
    """On a GPU or in a compiled graph this is an assertion, so that nothing waits for the values."""
    if not condition.is_cpu or is_traced(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ArgumentError(message)


def check_hints(owner: str, hints: Collection[str]) -> None:
    for name in hints:
        if not name.startswith("ub_"):
            raise ArgumentTypeError(f"{owner}: unknown argument {name!r}")


def check_context_group(owner: str, cp_group: Any) -> None:
    for group in cp_group if isinstance(cp_group, list | tuple) else [cp_group]:
        if group is not None:
            check_type("cp_group", group, torch.distributed.ProcessGroup)
            refuse_unless(owner, "the size of cp_group", group.size(), 1)


class CompositeLayer(torch.nn.Module):
    """A layer whose parameters all belong to its children."""

    def reset_parameters(self) -> None:
        """Initialises the children's parameters, first creating those on the meta device."""
        for child in self.children():
            if (reset := getattr(child, "reset_parameters", None)) is not None:
                reset()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """Gives the children of a layer that was built with `tp_size` alone their group."""
        for child in self.children():
            if (give := getattr(child, "set_tensor_parallel_group", None)) is not None:
                give(tp_group)

    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: Any, cp_stream: Any, cp_comm_type: str = "p2p"
    ) -> None:
        """Takes None or groups of one rank, for which the other arguments say nothing."""
        check_context_group(type(self).__name__, cp_group)
