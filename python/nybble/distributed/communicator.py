"""The ranks that take part in collectives, and channels between two of them."""

from __future__ import annotations

import datetime
import weakref
from typing import Any

import torch
import torch.distributed as dist

from nybble import _core
from nybble._arguments import Array, check_integer, check_type
from nybble.distributed._elements import as_bytes
from nybble.distributed.errors import CollectiveError
from nybble.distributed.networks import GroupNetwork, MpiNetwork
from nybble.errors import ArgumentError, ArgumentTypeError


class Channel:
    """A window of memory on each of two ranks, and a counter in each direction. `Communicator.channel` makes one.

    Attributes:
        window: This rank's bytes, as a uint8 tensor that starts as zeros. View it as any type.
    """

    def __init__(self, native: _core.Channel) -> None:
        self._native = native
        self.window = torch.from_numpy(native.window())

    def put(self, x: Array, offset: int = 0) -> None:
        """Copies `x`, a contiguous tensor on the CPU, into the peer's window from byte `offset` on."""
        check_integer("offset", offset, bits=64)
        self._native.put(as_bytes("put", "x", x), offset)

    def get(self, out: Array, offset: int = 0) -> Array:
        """Fills `out` from the peer's window, from byte `offset` on, and returns it."""
        check_integer("offset", offset, bits=64)
        self._native.get(as_bytes("get", "out", out, written=True), offset)
        return out

    def signal(self) -> None:
        """Lets one `wait` of the peer return. The peer then sees all that this rank wrote before."""
        self._native.signal()

    def wait(self, timeout: float | datetime.timedelta | None = None) -> None:
        """Raises CollectiveError if the peer ends, or after `timeout` seconds, by default the communicator's."""
        self._native.wait(None if timeout is None else _seconds(timeout))


class Communicator:
    """Pass one as `group=` to choose how collectives travel. Every rank must make it together, with the same options.

    Args:
        group: A process group, by default the whole world, or an mpi4py communicator.
        shared_memory: Whether to leave the group's network if all ranks are on one host.
        timeout: The seconds that a rank waits for another. By default the process group's, or 600.
        gpu_route: The best route that tensors on GPUs may take: "network" is the group's own, "peer" reads other GPUs'
            memory, and "switch" lets an NVSwitch sum. The last two have never run on hardware. See `explain`.
    """

    def __init__(
        self,
        group: Any = None,
        *,
        shared_memory: bool = True,
        timeout: float | datetime.timedelta | None = None,
        gpu_route: str = "network",
    ) -> None:
        check_type("shared_memory", shared_memory, bool)
        check_type("gpu_route", gpu_route, str)
        network = MpiNetwork(group) if hasattr(group, "Get_rank") else GroupNetwork(_network_of(process_group(group)))
        self.rank: int = network.rank
        self.size: int = network.size
        seconds = network.timeout if timeout is None else _seconds(timeout)
        self.native = _core.Communicator(network, seconds, shared_memory, gpu_route)

    @property
    def uses_shared_memory(self) -> bool:
        """Whether CPU tensors travel through memory, and not by the group's network."""
        return self.native.uses_shared_memory()

    def channel(self, peer: int, nbytes: int) -> Channel:
        """This end of a channel whose two windows have `nbytes` each. It needs shared memory.

        The n-th calls of two ranks for each other make one channel, and neither waits.
        """
        check_integer("peer", peer)
        check_integer("nbytes", nbytes, bits=64)
        return Channel(self.native.channel(peer, nbytes))


of_group: weakref.WeakKeyDictionary[Any, Communicator] = weakref.WeakKeyDictionary()


def communicator_of(op: str, group: Any) -> Communicator:
    """A process group's keeps to that group's own transport."""
    if isinstance(group, Communicator):
        return group
    group = process_group(group)
    found = of_group.get(group)
    if found is None:
        try:
            found = of_group[group] = Communicator(group, shared_memory=False)
        except CollectiveError as error:
            raise CollectiveError(str(error).replace("Communicator", op, 1)) from None
    return found


def process_group(group: Any) -> Any:
    if group is None:
        group = dist.distributed_c10d._world.default_pg
        if group is None:
            raise ArgumentError("group is None, but torch.distributed.init_process_group has not been called")
    elif not isinstance(group, dist.ProcessGroup | dist.ProcessGroupGloo):
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ArgumentError("group does not include this rank")
        raise ArgumentTypeError(f"group is a {type(group).__name__}, expected a ProcessGroup or a Communicator")
    return group


def _network_of(group: Any) -> Any:
    """The back end "nybble" has Gloo inside."""
    return getattr(group, "gloo", group)


def _seconds(timeout: float | datetime.timedelta) -> float:
    check_type("timeout", timeout, (int, float, datetime.timedelta))
    return timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else float(timeout)
