"""The collectives. None records gradients. `scheme` is the wire format, and None sends values as they are."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nybble.ops import quantize
from nybble.schemes import Scheme

_COMBINE: dict[str, Any] = {"sum": torch.add, "avg": torch.add, "max": torch.maximum, "min": torch.minimum}


def _rounded(x: torch.Tensor, scheme: str | Scheme | None) -> torch.Tensor:
    flat = x.detach().reshape(-1)
    return flat if scheme is None or not flat.numel() else quantize(flat, scheme).dequantize()


def _exchange(parts: Sequence[torch.Tensor], counts: Sequence[int], group: Any) -> list[torch.Tensor]:
    sent = torch.cat(list(parts))
    received = sent.new_empty(sum(counts))
    sizes = [count * sent.itemsize for count in counts]
    dist.all_to_all_single(received.view(torch.uint8), sent.view(torch.uint8), sizes, [p.nbytes for p in parts], group)
    return list(received.split(list(counts)))


def _reduce(parts: Sequence[torch.Tensor], op: str, group: Any) -> torch.Tensor:
    terms = _exchange(parts, [len(parts[0])] * len(parts), group)
    total: torch.Tensor = functools.reduce(_COMBINE[op], [term.float() for term in terms])
    return total / len(parts) if op == "avg" else total


def _fill(out: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    out.detach().copy_(values.view(out.shape))
    return out


def all_reduce(t: torch.Tensor, scheme: str | Scheme | None = None, group: Any = None, op: str = "sum") -> torch.Tensor:
    """Replaces `t` by its "sum", "avg", "max" or "min" over the ranks, and returns it."""
    return _fill(t, _rounded(_reduce([_rounded(t, scheme)] * dist.get_world_size(group), op, group), scheme))


def reduce_scatter(
    out: torch.Tensor, t: torch.Tensor, scheme: str | Scheme | None = None, group: Any = None, op: str = "sum"
) -> torch.Tensor:
    """Reduces `t`, and leaves the r-th of its equal flat shards in `out` on rank r. Returns `out`."""
    shards = t.reshape(dist.get_world_size(group), out.numel())
    return _fill(out, _reduce([_rounded(shard, scheme) for shard in shards], op, group))


def all_gather(
    out: torch.Tensor, t: torch.Tensor, scheme: str | Scheme | None = None, group: Any = None
) -> torch.Tensor:
    """Fills `out` with every rank's `t`, one after another. Returns `out`."""
    size = dist.get_world_size(group)
    return _fill(out, torch.cat(_exchange([_rounded(t, scheme)] * size, [t.numel()] * size, group)))


def all_to_all(
    out: torch.Tensor,
    t: torch.Tensor,
    out_splits: Sequence[int] | None = None,
    splits: Sequence[int] | None = None,
    scheme: str | Scheme | None = None,
    group: Any = None,
) -> torch.Tensor:
    """Sends `splits[r]` rows of `t` to rank r, and takes `out_splits[r]` rows of `out` from it. Returns `out`."""
    size = dist.get_world_size(group)
    parts = [_rounded(part, scheme) for part in t.split(list(splits or [len(t) // size] * size))]
    counts = [rows * math.prod(out.shape[1:]) for rows in out_splits or [len(out) // size] * size]
    return _fill(out, torch.cat(_exchange(parts, counts, group)))


def broadcast(t: torch.Tensor, root: int = 0, scheme: str | Scheme | None = None, group: Any = None) -> torch.Tensor:
    """Replaces `t` by that of rank `root` of the group, and returns it."""
    values = _rounded(t, scheme).clone()
    dist.broadcast(values, group=group, group_src=root)
    return _fill(t, values)


def barrier(group: Any = None) -> None:
    """Returns once every rank has called it."""
    dist.barrier(group)
