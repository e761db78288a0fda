"""Attention, rotary embeddings and the KV cache."""

from nybble.pytorch.attention.dot_product import DotProductAttention
from nybble.pytorch.attention.inference import InferenceParams
from nybble.pytorch.attention.multi_head import MultiheadAttention
from nybble.pytorch.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = [
    "DotProductAttention",
    "InferenceParams",
    "MultiheadAttention",
    "RotaryPositionEmbedding",
    "apply_rotary_pos_emb",
]
