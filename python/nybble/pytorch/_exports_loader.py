"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.packed import pack, packed_weights
from nybble.pytorch.packed_weight import PackedWeight

__all__ = ["PackedWeight", "pack", "packed_weights"]
