"""Quantized Hugging Face checkpoints: their files, their dialects, and models made from them. It needs PyTorch."""

from nybble.errors import CheckpointError

__all__ = ["CheckpointError"]
