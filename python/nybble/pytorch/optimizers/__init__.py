"""Optimizers that update all of a group's tensors in one call."""

from nybble.pytorch.optimizers.fused_adam import FusedAdam
from nybble.pytorch.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedSGD"]
