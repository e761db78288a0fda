"""Initialisers, questions about the device, and the calls that set up Transformer Engine's communication buffers."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nybble._arguments import check_size
from nybble.errors import ArgumentError
from nybble.pytorch.module.base import DEFAULT_DEVIATION
from nybble.pytorch.runtime.contexts import is_bf16_available

__all__ = [
    "attention_mask_func",
    "get_cudnn_version",
    "get_default_init_method",
    "get_device_compute_capability",
    "init_method_normal",
    "is_bf16_available",
    "is_bf16_compatible",
    "scaled_init_method_normal",
]

Tensor = torch.Tensor

is_bf16_compatible = is_bf16_available


def init_method_normal(sigma: float) -> Callable[[Tensor], Tensor]:
    """An `init_method` that draws from a normal distribution with this standard deviation."""
    if not sigma >= 0:
        raise ArgumentError(f"init_method_normal: sigma is {sigma}, expected 0 or more")
    return functools.partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> Callable[[Tensor], Tensor]:
    """`init_method_normal(sigma / sqrt(2 * num_layers))`, for the matrices that write to the residual stream."""
    check_size("scaled_init_method_normal", "num_layers", num_layers, 1)
    return init_method_normal(sigma / math.sqrt(2 * num_layers))


def get_default_init_method() -> Callable[[Tensor], Tensor]:
    """What `init_method=None` means to a layer."""
    return init_method_normal(DEFAULT_DEVIATION)


def attention_mask_func(attention_scores: Tensor, attention_mask: Tensor) -> Tensor:
    """Sets the scores to -10000 where the mask is true, in place."""
    return attention_scores.masked_fill_(attention_mask, -10000.0)


def get_device_compute_capability(device: torch.device | None = None) -> tuple[int, int]:
    """That of `device`, by default the current GPU.

    For a CPU it is (10, 0), the first with every recipe: scripts ask in order to skip what a GPU lacks.
    """
    is_gpu = torch.cuda.is_available() and (device is None or torch.device(device).type == "cuda")
    return torch.cuda.get_device_capability(device) if is_gpu else (10, 0)


def get_cudnn_version() -> tuple[int, int, int]:
    """That of PyTorch's cuDNN, or (0, 0, 0) if it has none. nybble does not call cuDNN itself."""
    number = torch.backends.cudnn.version() or 0
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return major, rest // 100, rest % 100


class UserBufferQuantizationMode(enum.Enum):
    """An argument of `initialize_ub`."""

    NONE = "none"
    FP8 = "fp8"


def initialize_ub(shape: Sequence[int], tp_size: int, *hints: Any, **named_hints: Any) -> None:
    """Does nothing. In Transformer Engine it prepares to overlap communication with products, for speed alone."""


def destroy_ub() -> None:
    """Does nothing, like `initialize_ub`."""
