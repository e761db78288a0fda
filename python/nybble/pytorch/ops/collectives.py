"""Collectives of `torch.distributed` as differentiable operations."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from nybble._arguments import check_type
from nybble.pytorch.ops._base import BasicOperation
from nybble.pytorch.parallel.collectives import group_called
from nybble.pytorch.parallel.differentiable import communicate
from nybble.pytorch.parallel.split import Ranks

Tensor = torch.Tensor


class _Collective(BasicOperation):
    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        if process_group is not None:
            check_type("process_group", process_group, dist.ProcessGroup)
        self._ranks = Ranks.of(type(self).__name__, process_group)

    @property
    def process_group(self) -> Any:
        return group_called(self._ranks.name) if self._ranks.name else None

    def _run(self, x: Tensor, kind: str) -> Tensor:
        check_type("input", x, Tensor)
        if self._ranks.name:
            name, size = self._ranks.name, self._ranks.size
        elif dist.is_available() and dist.is_initialized():
            name, size = dist.group.WORLD.group_name, dist.get_world_size()  # type: ignore[union-attr]
        else:
            return x
        return x if size == 1 else communicate(x, kind, name, size)


class AllReduce(_Collective):
    """Sums over the ranks, by default all of them. As in tensor parallelism, the gradient passes through unchanged.

    `reduce_in_backward` does nothing, as in Transformer Engine.
    """

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, "all_reduce")


class AllGather(_Collective):
    """Joins the ranks' inputs along dimension 0."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, "all_gather")


class ReduceScatter(_Collective):
    """Sums over the ranks, and gives each its share of dimension 0."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, "reduce_scatter")
