"""The arguments of a launch that the bindings do not read by themselves."""

from __future__ import annotations

import ctypes
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from nybble import _core
from nybble.errors import ArgumentError, ArgumentTypeError

if TYPE_CHECKING:
    import numpy as np

CPU = -1

# DLPack's codes, by NumPy's kind or by the name in ml_dtypes.
_TYPE_CODES = {
    "i": 0,
    "u": 1,
    "f": 2,
    "bfloat16": 4,
    "b": 6,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
    "float6_e2m3fn": 15,
    "float6_e3m2fn": 16,
    "float4_e2m1fn": 17,
}
_OPAQUE = 3


class Description(NamedTuple):
    address: int
    type_code: int
    bits: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_writable: bool
    gpu: int
    stream: int


def plain_form(value: Any, kernel: str, position: int) -> object:
    """A Python number, the bytes of a struct, or a `Description` of an array."""
    import numpy as np

    name = f"{kernel}: argument {position}"
    if isinstance(value, bytes | bytearray | ctypes.Structure | np.void):
        return value.tobytes() if isinstance(value, np.void) else bytes(value)
    if isinstance(value, np.generic):
        if isinstance(number := value.item(), int | float):
            return number
    elif isinstance(value, np.ndarray):
        return _describe(name, value.__array_interface__, value.dtype, CPU)
    elif hasattr(value, "__cuda_array_interface__"):
        interface = value.__cuda_array_interface__
        dtype = value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else np.dtype(interface["typestr"])
        return _describe(name, interface, dtype, _gpu_of(value, interface["data"][0]))
    raise ArgumentTypeError(
        f"{name} is a {type(value).__name__}, expected an array, a QuantizedTensor, a number, bytes or None"
    )


def _gpu_of(value: Any, address: int) -> int:
    """The CUDA array interface names no device, and gives an empty array no address."""
    if hasattr(value, "__dlpack_device__"):
        return int(value.__dlpack_device__()[1])
    return _core.gpu_of_address(address) if address else 0


def _describe(name: str, interface: dict[str, Any], dtype: np.dtype[Any], gpu: int) -> Description:
    shape, size = tuple(interface["shape"]), dtype.itemsize
    strides = interface.get("strides") or [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if dtype.hasobject or not dtype.isnative or size == 0 or interface.get("mask") is not None:
        raise ArgumentTypeError(f"{name} has dtype {dtype} or a mask, expected plain numbers in this machine's order")
    if any(stride % size for stride in strides):
        raise ArgumentError(f"{name} has strides of {tuple(strides)} bytes, expected whole elements of {size}")
    is_builtin = dtype.type.__module__ == "numpy"
    code = _TYPE_CODES.get(dtype.kind if is_builtin else dtype.name, _OPAQUE)
    address, is_read_only = interface["data"]
    steps = tuple(stride // size for stride in strides)
    return Description(
        address, code, min(8 * size, 128), shape, steps, not is_read_only, gpu, interface.get("stream") or 0
    )


def stream_handle(stream: Any) -> int:
    """From a handle, or a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        handle = stream.__cuda_stream__()[1]
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or not 0 <= handle < 2**64:
        raise ArgumentTypeError(f"stream is {stream!r}, expected a CUDA stream or its handle")
    return handle


def gpu_index(device: object) -> int:
    """From a name such as "cuda:1", or a PyTorch device."""
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ArgumentError(f"device is {device!r}, expected 'cpu' or a GPU such as 'cuda:0'")
    return CPU if kind == "cpu" else int(index or 0)
