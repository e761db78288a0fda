"""Tensors of any type and strides, as the C++ collectives take them."""

from __future__ import annotations

import numpy as np
import torch

from nybble._arguments import Array
from nybble.errors import ArgumentError, ArgumentTypeError

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16})
FP8_FORMATS = {
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
}


def as_tensor(op: str, name: str, x: Array, written: bool = False) -> torch.Tensor:
    """The same memory, outside autograd. Only an array that is not `written` may have to be copied."""
    if isinstance(x, torch.Tensor):
        return x.detach()
    if not isinstance(x, np.ndarray):
        raise ArgumentTypeError(f"{op}: {name} is a {type(x).__name__}, expected a PyTorch tensor or NumPy array")
    if not x.flags.writeable or min(x.strides, default=0) < 0:
        if written:
            raise ArgumentError(
                f"{op}: {name} is read-only or runs backwards, expected an array that PyTorch can write"
            )
        x = x.copy()
    dtype = getattr(torch, x.dtype.name, None)  # the names of ml_dtypes are PyTorch's too
    if not isinstance(dtype, torch.dtype) or not x.dtype.isnative:
        raise ArgumentTypeError(f"{op}: {name} has dtype {x.dtype}, expected one that PyTorch has")
    return torch.from_numpy(x.view(f"u{x.itemsize}")).view(dtype) if x.dtype.isbuiltin == 2 else torch.from_numpy(x)


def dense(x: torch.Tensor) -> torch.Tensor:
    """`x` itself if its bytes are its elements in order, and else a copy."""
    return x.resolve_neg().resolve_conj().contiguous()


def as_bytes(op: str, name: str, x: Array, written: bool = False) -> torch.Tensor:
    tensor = as_tensor(op, name, x, written)
    if dense(tensor) is not tensor:
        raise ArgumentError(f"{op}: {name} has strides {tensor.stride()}, expected a contiguous tensor")
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
