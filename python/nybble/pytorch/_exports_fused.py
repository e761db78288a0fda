"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.norms import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
