"""Quantizing the shards of a matrix as one process would quantize the whole, and joining the results."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble.pytorch.parallel import collectives
from nybble.schemes import Scheme

Tensor = torch.Tensor
_HADAMARD_RUN = 16


class Shard(NamedTuple):
    """What to make of one rank's part of a matrix.

    Attributes:
        dimension: Along which the ranks share out the matrix, or None if each has all of it.
        for_gemm: Whether the buffers are in the layout of products, and not in the plain one that `join` takes.
        stream: Each has random bits of its own.
        delayed: The multiplier and the amax of delayed scaling.
        row_sum: The name of a type, to get the sum over rows.
    """

    values: Tensor
    rowwise: Scheme | None
    columnwise: Scheme | None
    dimension: int | None
    for_gemm: bool = False
    seed: int | Tensor = 0
    stream: int = 0
    delayed: tuple[Tensor | None, Tensor | None] = (None, None)
    row_sum: str | None = None

    def request(self) -> tuple[Any, ...]:
        schemes = [scheme and scheme.native for scheme in (self.rowwise, self.columnwise)]
        return False, None, *schemes, self.row_sum, self.seed, *self.delayed

    def shared_copies(self) -> list[int]:
        """Those with an amax that spans the ranks: 0 for the row-wise one, and 1 for the column-wise one."""
        if self.dimension is None or self.delayed[0] is not None:
            return []
        copies = enumerate((self.rowwise, self.columnwise))
        return [i for i, s in copies if s and (_by_tensor(s) or (_by_line(s) and i != self.dimension))]


def _by_tensor(scheme: Scheme) -> bool:
    return "tensor" in (scheme.block, scheme.global_scope)


def _by_line(scheme: Scheme) -> bool:
    return "row" in (scheme.block, scheme.global_scope)


def quantize_shards(shards: Sequence[Shard], group: Any) -> list[tuple[Any, Any, Any]]:
    """Each one's row-wise buffer, column-wise buffer and row sum. All amaxes cross in one collective, if any must."""
    requests = [shard.request() for shard in shards]
    measured, shared = [], []
    for shard, request in zip(shards, requests, strict=True):
        copies = shard.shared_copies()
        amaxes = _core.wide_amaxes(shard.values, request, shard.for_gemm) if copies else None
        shared += [amaxes[copy] for copy in copies if amaxes and amaxes[copy] is not None]
        measured.append(amaxes)
    collectives.share_amaxes(shared, group)
    return [
        _core.quantize_shard(shard.values, request, shard.for_gemm, shard.stream, bool(amaxes), *amaxes or (None, None))
        for shard, request, amaxes in zip(shards, requests, measured, strict=True)
    ]


def block_height(scheme: Scheme, columnwise: bool) -> int:
    """The rows that share a scale, or 0 for all."""
    across, along = scheme.block_shape
    return along if columnwise else across


def has_whole_blocks(scheme: Scheme, columnwise: bool, rows: Any) -> bool:
    """Whether shards of so many rows can be quantized apart and then joined."""
    step = max(block_height(scheme, columnwise), _HADAMARD_RUN if columnwise and scheme.hadamard else 1)
    return bool(rows > 0 and rows % step == 0)


class Part(NamedTuple):
    """The codes, the scales or the global scale in a plain buffer: a matrix of bytes.

    Each of its rows belongs to `height` rows of values, or with 0 to all of them.
    """

    offset: int
    rows: int
    row_bytes: int
    height: int

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.row_bytes

    def of(self, buffers: Tensor) -> Tensor:
        return buffers[..., self.offset : self.end].unflatten(-1, (self.rows, self.row_bytes))  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=1024)
def parts_of(scheme: Scheme, rows: int, columns: int, columnwise: bool) -> tuple[Part, ...]:
    """For a matrix with a row or more."""
    heights = 1, block_height(scheme, columnwise), int(scheme.global_scope == "row" and not columnwise)
    parts = []
    for (offset, nbytes), height in zip(
        _core.buffer_spans(scheme.native, (rows, columns), columnwise), heights, strict=False
    ):
        count = -(-rows // height) if height else 1
        parts.append(Part(offset, count, nbytes // count, height))
    return tuple(parts)


@functools.lru_cache(maxsize=256)
def _sources(whole: Part, shard_rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each row of `whole`, the rank that has its first row of values, and where that rank has it."""
    rows = torch.arange(whole.rows, device=device)
    ranks = rows * whole.height // shard_rows
    return ranks, rows - ranks * shard_rows // whole.height


def join(gathered: Tensor, parts: Sequence[Part], shard_rows: int, whole_parts: Sequence[Part], out: Tensor) -> Tensor:
    """Fills the plain buffer `out` from `gathered`, [ranks, bytes]. Each rank had `shard_rows`, the last ones fewer."""
    for part, whole in zip(parts, whole_parts, strict=True):
        source, target = part.of(gathered), whole.of(out)
        if whole.height == 0:
            target.copy_(source[0])
        elif shard_rows % whole.height:
            target.copy_(source[_sources(whole, shard_rows, out.device)])
        else:
            full, rest = divmod(whole.rows, part.rows)
            target[: whole.rows - rest].unflatten(0, (full, part.rows)).copy_(source[:full])
            if rest:
                target[-rest:].copy_(source[full, :rest])
    return out


class Gathered:
    """Starts to gather the plain buffers of each rank's matrix of `shape`, into that of all their rows."""

    def __init__(self, buffer: Tensor, scheme: Scheme, shape: tuple[int, int], columnwise: bool, group: Any) -> None:
        self.pending = collectives.all_gather(buffer[None], group)
        self.scheme, self.shard_rows, self.shape = scheme, shape[0], (shape[0] * group.size(), shape[1])
        self.parts, self.whole_parts = parts_of(scheme, *shape, columnwise), parts_of(scheme, *self.shape, columnwise)

    @functools.cached_property
    def _whole(self) -> Tensor:
        gathered = self.pending()
        whole = gathered.new_empty(self.whole_parts[-1].end)
        return join(gathered, self.parts, self.shard_rows, self.whole_parts, whole)

    def for_gemm(self, columnwise: bool) -> collectives.Pending:
        """As products read it. Under a symmetric scheme it serves as either copy."""
        return lambda: _core.buffer_for_gemm(self._whole, self.scheme.native, self.shape, columnwise)
