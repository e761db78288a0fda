"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.packed import pack, packed_weights
from nybble.pytorch.packed_weight import PackedWeight
from nybble.pytorch.pretrained import from_pretrained

__all__ = ["PackedWeight", "from_pretrained", "pack", "packed_weights"]
