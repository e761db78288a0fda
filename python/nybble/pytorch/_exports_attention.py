"""Public names, on their way into `__init__.py`."""

from nybble.pytorch.attention import DotProductAttention, InferenceParams, MultiheadAttention, RotaryPositionEmbedding
from nybble.pytorch.transformer import TransformerLayer

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "TransformerLayer",
]
