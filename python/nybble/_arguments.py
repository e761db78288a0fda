"""Checks and conversions of arguments that are not tensors. Tensors are checked in C++."""

import sys
from typing import Any, TypeAlias

from nybble.errors import ArgumentError, ArgumentTypeError

Array: TypeAlias = Any
"""A PyTorch tensor or a NumPy array. Results are of the same kind."""


def check_type(name: str, value: object, expected: type | tuple[type, ...]) -> None:
    if not isinstance(value, expected):
        names = " or ".join(kind.__name__ for kind in (expected if isinstance(expected, tuple) else (expected,)))
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, expected {names}")


def check_integer(name: str, value: int, bits: int = 32) -> None:
    """That it fits the C++ type. C++ checks its range."""
    check_type(name, value, int)
    if abs(value) >= 2 ** (bits - 1):
        raise ArgumentError(f"{name} is {value}, which is out of range")


def refuse_unless(owner: str, name: str, value: object, supported: object) -> None:
    """For an argument of Transformer Engine's that nybble takes with one value only."""
    if value != supported:
        raise ArgumentError(f"{owner}: {name} is {value!r}, but only {supported!r} is supported")


def dtype_name(argument: str, dtype: object) -> str:
    """The name of a floating-point type, given as a name, a PyTorch or NumPy dtype, or a NumPy scalar type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16"):
        raise ArgumentTypeError(f"{argument} is {dtype}, expected float32, bfloat16 or float16")
    return name


def draw_seed(like: Array) -> int | Array:
    """A seed from the global generator of the framework and device that `like` belongs to.

    PyTorch's stays on the device, where no step waits for it and a CUDA graph draws it anew at each replay.
    """
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return torch.randint(2**63 - 1, (1,), device=like.device).view(torch.uint8)
    import numpy as np

    return int(np.random.randint(2**63 - 1, dtype=np.int64))  # noqa: NPY002


def seed_for(like: Array, seed: int | None, stochastic: bool) -> int | Array:
    """The user's seed or, if rounding needs one, a fresh one."""
    if seed is None:
        return draw_seed(like) if stochastic else 0
    check_type("seed", seed, int)
    if not 0 <= seed < 2**64:
        raise ArgumentError(f"seed is {seed}, expected 0 to 2**64 - 1")
    return seed


def like_array(value: Array | float | None, like: Array) -> Array | None:
    """A number as a float32 scalar of the kind and device of `like`. Anything else stays as it is."""
    import numpy as np

    if not isinstance(value, int | float | np.floating):
        return value
    array = np.array(value, dtype=np.float32)
    return like.new_empty(0).float().new_tensor(array) if hasattr(like, "new_tensor") else array
