"""Collectives that send 4 or 8 bits an element. Importing this registers the `torch.distributed` back end "nybble"."""

from nybble.distributed import backend
from nybble.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    explain,
    reduce_scatter,
)
from nybble.distributed.communicator import Channel, Communicator
from nybble.distributed.errors import CollectiveError
from nybble.distributed.hooks import compress_fsdp, ddp_hook

backend.register()

__all__ = [
    "Channel",
    "CollectiveError",
    "Communicator",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "barrier",
    "broadcast",
    "compress_fsdp",
    "ddp_hook",
    "explain",
    "reduce_scatter",
]
