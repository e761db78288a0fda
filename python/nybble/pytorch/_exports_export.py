"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.ptq.in_place import quantize_weights

__all__ = ["quantize_weights"]
