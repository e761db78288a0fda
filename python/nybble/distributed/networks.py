"""Adapters that let the C++ algorithms move bytes over a PyTorch process group or an mpi4py communicator."""

from __future__ import annotations

import datetime
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from nybble._arguments import Array
from nybble.distributed.errors import CollectiveError
from nybble.errors import ArgumentError

DEFAULT_TIMEOUT = 600.0

_FIRST_TAG = 0x6E796200  # far from the tags of a program's own messages
_tags_used: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_abandoned: list[object] = []  # transfers that failed, with the memory that they may still touch


def _backend_of(group: Any, device: str) -> Any:
    if isinstance(group, dist.ProcessGroupGloo):
        return group if device == "cpu" else None
    return group._get_backend(torch.device(device)) if torch.device(device) in group._device_types else None


class GroupNetwork:
    """Gloo gets one message for each pair of ranks, so that a failure has a name. Others get an all-to-all."""

    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._group = weakref.ref(group)  # so that destroying the group frees it
        self._tag = _tags_used[group] = _tags_used.get(group, _FIRST_TAG) + 1
        host, gpu = _backend_of(group, "cpu"), _backend_of(group, "cuda")
        self._has_gloo = isinstance(host, dist.ProcessGroupGloo)
        self._only_gloo = self._has_gloo and (gpu is None or isinstance(gpu, dist.ProcessGroupGloo))
        self._only_gpus = host is None and gpu is not None
        try:
            self.timeout: float = (gpu if host is None else host).options._timeout.total_seconds()
        except (AttributeError, RuntimeError):
            self.timeout = DEFAULT_TIMEOUT

    def exchange(self, sent: Sequence[Array], received: Sequence[Array], timeout: float) -> None:
        group = self._group()
        if group is None:
            raise CollectiveError("the process group has been destroyed")
        sent, received = ([_as_tensor(part) for part in parts] for parts in (sent, received))
        device = "cpu" if self._only_gloo else "cuda" if self._only_gpus else sent[0].device.type
        staged = [part if part.device.type == device else torch.empty_like(part, device=device) for part in received]
        sent = [part if part.device.type == device else part.to(device) for part in sent]
        if device == "cpu" and self._has_gloo:
            self._exchange_in_pairs(group, sent, staged, timeout)
        else:
            try:
                dist.all_to_all(staged, sent, group)
            except RuntimeError as error:
                raise CollectiveError(f"the process group failed: {error}") from error
        for part, stage in zip(received, staged, strict=True):
            if stage is not part:
                part.copy_(stage)

    def _exchange_in_pairs(self, group: Any, sent: Sequence[Array], received: Sequence[Array], timeout: float) -> None:
        deadline = time.monotonic() + timeout
        transfers, unreachable = [], {}
        for start, parts in ((group.recv, received), (group.send, sent)):
            for peer in _peers_with_bytes(self.rank, parts):
                try:
                    transfers.append((peer, start([parts[peer]], peer, self._tag)))
                except RuntimeError as error:  # go on, or the other ranks would blame this one
                    unreachable[peer] = error
        for peer, transfer in [] if unreachable else transfers:
            try:
                transfer.wait(datetime.timedelta(seconds=max(deadline - time.monotonic(), 0.1)))
            except RuntimeError as error:
                unreachable[peer] = error
                break
        if unreachable:
            _abandoned.append(transfers)
            names = " and ".join(f"rank {peer}" for peer in sorted(unreachable))
            if time.monotonic() >= deadline - 0.002:  # Gloo counts whole milliseconds
                raise CollectiveError(f"{names} did not answer within {timeout:g} s")
            raise CollectiveError(f"{names} has ended or cannot be reached: {unreachable.popitem()[1]}")


class MpiNetwork:
    timeout = DEFAULT_TIMEOUT
    _LONGEST = 1 << 30  # MPI counts in ints

    def __init__(self, communicator: Any) -> None:
        self._communicator = communicator.Dup()
        self.rank: int = communicator.Get_rank()
        self.size: int = communicator.Get_size()

    def exchange(self, sent: Sequence[Array], received: Sequence[Array], timeout: float) -> None:
        if isinstance(sent[0], torch.Tensor):
            raise ArgumentError("MPI: the tensors are on a GPU, expected cpu or a gpu_route that these GPUs have")
        deadline = time.monotonic() + timeout
        transfers = [
            (peer, start(parts[peer][offset : offset + self._LONGEST], peer, 0))
            for start, parts in ((self._communicator.Irecv, received), (self._communicator.Isend, sent))
            for peer in _peers_with_bytes(self.rank, parts)
            for offset in range(0, len(parts[peer]), self._LONGEST)
        ]
        for peer, request in transfers:
            while not request.Test():
                os.sched_yield()
                if time.monotonic() > deadline:
                    _abandoned.append((transfers, sent, received))
                    raise CollectiveError(f"rank {peer} did not answer within {timeout:g} s")


def _peers_with_bytes(rank: int, parts: Sequence[Array]) -> list[int]:
    """From the next rank on, so that not all start with the same."""
    return [peer for peer in (*range(rank + 1, len(parts)), *range(rank)) if len(parts[peer])]


def _as_tensor(part: Array) -> torch.Tensor:
    return part if isinstance(part, torch.Tensor) else torch.from_numpy(part)
