"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.base import TransformerEngineBaseModule
from nybble.pytorch.grouped_linear import GroupedLinear
from nybble.pytorch.layernorm_linear import LayerNormLinear
from nybble.pytorch.layernorm_mlp import LayerNormMLP

__all__ = ["GroupedLinear", "LayerNormLinear", "LayerNormMLP", "TransformerEngineBaseModule"]
