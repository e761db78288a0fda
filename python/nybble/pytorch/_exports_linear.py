"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.base import TransformerEngineBaseModule
from nybble.pytorch.layernorm_linear import LayerNormLinear
from nybble.pytorch.layernorm_mlp import LayerNormMLP

__all__ = ["LayerNormLinear", "LayerNormMLP", "TransformerEngineBaseModule"]
