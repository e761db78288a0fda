"""Collectives of `torch.distributed` as differentiable operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nybble._arguments import check_type
from nybble.errors import ShapeError
from nybble.pytorch.ops._base import BasicOperation

Tensor = torch.Tensor
Collective = Callable[[Tensor, Any], Tensor]


def _all_reduce(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _all_gather(x: Tensor, group: Any) -> Tensor:
    if x.ndim == 0:
        raise ShapeError("AllGather: input has shape [], expected a first dimension")
    whole = x.new_empty(len(x) * dist.get_world_size(group), *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group)
    return whole


def _reduce_scatter(x: Tensor, group: Any) -> Tensor:
    ranks = dist.get_world_size(group)
    if x.ndim == 0 or len(x) % ranks:
        raise ShapeError(f"ReduceScatter: input has shape {list(x.shape)}, expected rows for each of {ranks} ranks")
    part = x.new_empty(len(x) // ranks, *x.shape[1:])
    dist.reduce_scatter_tensor(part, x.contiguous(), group=group)
    return part


class _Communicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, forward: Collective, backward: Collective | None) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.collective is None else ctx.collective(grad, ctx.group), None, None, None


class _Collective(BasicOperation):
    def __init__(self, process_group: Any = None) -> None:
        super().__init__()
        if process_group is not None:
            check_type("process_group", process_group, dist.ProcessGroup)
        self.process_group = process_group

    def _run(self, x: Tensor, forward: Collective, backward: Collective | None) -> Tensor:
        check_type("input", x, Tensor)
        if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(self.process_group) == 1:
            return x
        return _Communicate.apply(x, self.process_group, forward, backward)  # type: ignore[no-any-return]


class AllReduce(_Collective):
    """Sums over the ranks, by default all of them. As in tensor parallelism, the gradient passes through unchanged.

    `reduce_in_backward` does nothing, as in Transformer Engine.
    """

    def __init__(self, process_group: Any = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, _all_reduce, None)


class AllGather(_Collective):
    """Joins the ranks' inputs along dimension 0."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, _all_gather, _reduce_scatter)


class ReduceScatter(_Collective):
    """Sums over the ranks, and gives each its share of dimension 0."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(input, _reduce_scatter, _all_gather)
