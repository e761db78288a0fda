"""The collectives. With `R(x)` for quantizing the flattened tensor under `scheme` and dequantizing it,

    all_reduce = cast(R(R(x_0) + R(x_1) + ... + R(x_last)))

with float32 sums in rank order. Every rank gets the same bits, whatever the algorithm and the transport. They take
PyTorch tensors and NumPy arrays of any strides, record no gradient, and on a CPU are complete when they return.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from nybble._arguments import Array, check_integer, integers_of
from nybble.distributed._calls import call, prepare
from nybble.distributed._elements import as_tensor
from nybble.distributed.communicator import Communicator, communicator_of, process_group
from nybble.errors import ShapeError
from nybble.schemes import Scheme


def all_reduce(
    t: Array,
    scheme: str | Scheme | None = None,
    group: Any = None,
    op: str = "sum",
    accumulate: object = "float32",
    algorithm: str | None = None,
    *,
    out: Array | None = None,
    format: str | None = None,
    seed: int | None = None,
) -> Array:
    """Reduces `t` over the ranks, in place unless `out` is given, and returns the result.

    Args:
        t: float32, bfloat16, float16 or FP8.
        scheme: The wire format. None sends the elements as they are.
        group: A process group, by default the whole world, or a `Communicator`.
        op: "sum", "avg", "max" or "min". "avg" divides before the outer `R`.
        accumulate: "float32", or "float16" to round every term and every partial sum to that.
        algorithm: "one_shot" or "two_shot". None chooses by size.
        format: Says that a uint8 tensor holds the codes of this FP8 format, such as "e4m3b15".
        seed: Of stochastic rounding, the same on every rank. By default the number of earlier collectives.
    """
    out = t if out is None else out
    call("all_reduce", t, out, group, (scheme, format, op, accumulate, algorithm, seed))
    return out


def reduce_scatter(
    out: Array,
    t: Array,
    scheme: str | Scheme | None = None,
    group: Any = None,
    op: str = "sum",
    accumulate: object = "float32",
    *,
    format: str | None = None,
    seed: int | None = None,
) -> Array:
    """Reduces `t` without the outer `R`, leaves the r-th of its equal flat shards in `out` on rank r, and returns that.

    Blocks start anew in each shard, and a tensor-wide scale spans all of `t`. The options are those of `all_reduce`.
    """
    call("reduce_scatter", t, out, group, (scheme, format, op, accumulate, None, seed))
    return out


def all_gather(
    out: Array, t: Array, scheme: str | Scheme | None = None, group: Any = None, *, seed: int | None = None
) -> Array:
    """Fills `out` with `R(t)` of each rank in turn, and returns it. Without a scheme, any element type goes."""
    call("all_gather", t, out, group, (scheme, None, "sum", "float32", None, seed))
    return out


def _size_of(group: Any) -> int:
    if isinstance(group, Communicator):
        return group.size
    checked = process_group(group)
    return torch.distributed.get_world_size() if group is None else int(checked.size())  # as PyTorch 2.10 can trace


def all_to_all(
    out: Array,
    t: Array,
    out_splits: Sequence[int] | None = None,
    splits: Sequence[int] | None = None,
    scheme: str | Scheme | None = None,
    group: Any = None,
    *,
    seed: int | None = None,
) -> Array:
    """Sends `splits[r]` rows of `t` to rank r, takes `out_splits[r]` rows of `out` from it, and returns `out`.

    Without splits, the rows are shared out evenly. Scales are as in `reduce_scatter`, and types as in `all_gather`.
    """
    size = _size_of(group)
    counts = _counts("splits", splits, t, size), _counts("out_splits", out_splits, out, size)
    call("all_to_all", t, out, group, (scheme, None, "sum", "float32", None, seed), *counts)
    return out


def broadcast(
    t: Array, root: int = 0, scheme: str | Scheme | None = None, group: Any = None, *, seed: int | None = None
) -> Array:
    """Replaces `t` by `R(t)` of rank `root` of the group, on that rank too, and returns it."""
    check_integer("root", root)
    call("broadcast", t, t, group, (scheme, None, "sum", "float32", None, seed), root)
    return t


def barrier(group: Any = None) -> None:
    """Returns once every rank has called it. It waits for no GPU."""
    communicator_of("barrier", group).native.barrier()


def explain(
    t: Array,
    scheme: str | Scheme | None = None,
    group: Any = None,
    op: str = "sum",
    accumulate: object = "float32",
    algorithm: str | None = None,
    *,
    format: str | None = None,
) -> str:
    """The route and algorithm that `all_reduce` would take, and why not a better one. Every rank must call it."""
    x, options = prepare("explain", as_tensor("explain", "t", t), (scheme, format, op, accumulate, algorithm, None))
    return communicator_of("explain", group).native.explain(x, options)


def _counts(name: str, splits: Sequence[int] | None, x: Array, size: int) -> list[int]:
    """In elements."""
    shape = tuple(getattr(x, "shape", ()))
    if not shape:
        raise ShapeError(f"all_to_all: the tensor of {name} has no dimensions, expected rows")
    rows = [shape[0] // size] * size if splits is None else integers_of(name, splits)
    if len(rows) != size or min(rows) < 0 or sum(rows) != shape[0]:
        raise ShapeError(f"all_to_all: {name} is {splits}, expected it to share out {shape[0]} rows among {size} ranks")
    return [count * math.prod(shape[1:]) for count in rows]
