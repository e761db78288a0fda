"""The collectives of parallel layers. Those that return a `Pending` run while the caller computes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nybble.errors import ArgumentError, ShapeError

Tensor = torch.Tensor
Pending = Callable[[], Tensor]
"""Waits, and returns the result."""


def _named(name: str, older_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, older_name)


def name_of(argument: str, group: Any) -> str:
    """A bare group of one rank, which is never used, may have none."""
    try:
        return group.group_name  # type: ignore[no-any-return]
    except RuntimeError:
        if group.size() == 1:
            return ""
        raise ArgumentError(f"{argument} has no name, expected a group that torch.distributed has made") from None


def group_called(name: str) -> Any:
    """Layers and compiled graphs keep a group's name, since a group can be neither copied nor spelt."""
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[attr-defined, arg-type]


def _pending(work: Any, result: Tensor) -> Pending:
    def wait() -> Tensor:
        work.wait()
        return result

    return wait


def all_reduce(x: Tensor, group: Any) -> Pending:
    """In place, if `x` is contiguous."""
    x = x.contiguous()
    return _pending(dist.all_reduce(x, group=group, async_op=True), x)


def gathered_shape(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    return shape[0] * ranks, *shape[1:]


def scattered_shape(shape: Sequence[int], ranks: int) -> tuple[int, ...]:
    if not shape or shape[0] % ranks:
        raise ShapeError(f"a tensor has shape {list(shape)}, expected a first dimension that {ranks} ranks can share")
    return shape[0] // ranks, *shape[1:]


def all_gather(x: Tensor, group: Any) -> Pending:
    whole = x.new_empty(gathered_shape(x.shape, group.size()))
    gather = _named("all_gather_single", "all_gather_into_tensor")
    return _pending(gather(whole, x.contiguous(), group=group, async_op=True), whole)


def reduce_scatter(x: Tensor, group: Any) -> Pending:
    shape = scattered_shape(x.shape, group.size())
    if x.is_cpu and "cpu:gloo" in dist.get_backend_config(group):  # its own is an all-reduce, with twice the bytes
        terms = x.new_empty(x.shape)
        pending = _pending(dist.all_to_all_single(terms, x.contiguous(), group=group, async_op=True), terms)
        return lambda: pending().view(group.size(), *shape).sum(0)
    part = x.new_empty(shape)
    scatter = _named("reduce_scatter_single", "reduce_scatter_tensor")
    return _pending(scatter(part, x.contiguous(), group=group, async_op=True), part)


def all_to_all(x: Tensor, sent: Sequence[int], received: Sequence[int], group: Any) -> Tensor:
    """`sent` and `received` count the rows for each rank and from each rank."""
    out = x.new_empty(sum(received), *x.shape[1:])
    dist.all_to_all_single(out, x.contiguous(), list(received), list(sent), group=group)
    return out


def share_amaxes(amaxes: Sequence[Tensor], group: Any) -> None:
    """Raises each float32 vector to its maximum over the ranks, in one collective."""
    if not amaxes:
        return
    bits = [amax.view(torch.int32) for amax in amaxes]  # as integers, so that a NaN wins
    shared = torch.cat(bits)
    dist.all_reduce(shared, dist.ReduceOp.MAX, group)
    torch._foreach_copy_(bits, shared.split([len(part) for part in bits]))
