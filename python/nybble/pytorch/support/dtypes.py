"""The types that kernels take, and the one that `torch.autocast` asks for."""

from __future__ import annotations

import torch

from nybble._arguments import VALUE_TYPES
from nybble.errors import ArgumentTypeError

DTYPE_NAMES: dict[torch.dtype, str] = {getattr(torch, name): name for name in VALUE_TYPES}


def autocast_dtype(x: torch.Tensor) -> torch.dtype | None:
    """That of `torch.autocast`, if it is on for the device of `x`."""
    device_type = "cpu" if x.is_cpu else x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def check_floating(owner: str, name: str, dtype: object) -> None:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ArgumentTypeError(f"{owner}: {name} is {dtype!r}, expected a floating-point type such as torch.bfloat16")
