"""Collectives that send 4 or 8 bits an element, over any `torch.distributed` group."""

from nybble.distributed.collectives import all_gather, all_reduce, all_to_all, barrier, broadcast, reduce_scatter

__all__ = ["all_gather", "all_reduce", "all_to_all", "barrier", "broadcast", "reduce_scatter"]
