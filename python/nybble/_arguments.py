"""Checks and conversions of arguments that are not tensors. Tensors are checked in C++."""

import operator
import sys
from collections.abc import Collection
from typing import Any, TypeAlias

from nybble.errors import ArgumentError, ArgumentTypeError

Array: TypeAlias = Any
"""A PyTorch tensor or a NumPy array. Results are of the same kind."""

VALUE_TYPES = ("float32", "bfloat16", "float16")


def check_type(name: str, value: object, expected: type | tuple[type, ...]) -> None:
    if not isinstance(value, expected):
        names = " or ".join(kind.__name__ for kind in (expected if isinstance(expected, tuple) else (expected,)))
        raise ArgumentTypeError(f"{name} is a {type(value).__name__}, expected {names}")


def check_integer(name: str, value: int, bits: int = 32) -> None:
    """That it fits the C++ type. C++ checks its range."""
    check_type(name, value, int)
    if abs(value) >= 2 ** (bits - 1):
        raise ArgumentError(f"{name} is {value}, which is out of range")


def check_flags(**flags: object) -> None:
    """0 and 1 pass too."""
    for name, value in flags.items():
        if not isinstance(value, int):
            check_type(name, value, bool)


def check_size(owner: str, name: str, size: int, least: int = 0) -> int:
    """Takes NumPy's and PyTorch's integers too."""
    if not hasattr(size, "__index__"):
        check_type(name, size, int)
    if size < least:
        raise ArgumentError(f"{owner}: {name} is {size}, expected {least} or more")
    return int(size)


def integers_of(name: str, values: Any) -> list[int]:
    """From a sequence, an array or a tensor."""
    try:
        found = list(map(operator.index, values.tolist() if hasattr(values, "tolist") else values))
    except TypeError:
        raise ArgumentTypeError(f"{name} is {values!r}, expected a sequence of integers") from None
    if found and not -(2**63) <= min(found) <= max(found) < 2**63:
        raise ArgumentError(f"{name} is {values!r}, expected integers that fit 64 bits")
    return found


def check_eps(owner: str, eps: float) -> float:
    check_type("eps", eps, (float, int))
    if not eps >= 0:
        raise ArgumentError(f"{owner}: eps is {eps}, expected 0 or more")
    return eps


def check_probability(name: str, value: float) -> float:
    check_type(name, value, (int, float))
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} is {value}, expected a probability from 0 to 1")
    return float(value)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ArgumentError(f"{name} is {value!r}, expected one of {', '.join([repr(choice) for choice in choices])}")


def refuse_given(owner: str, **arguments: object) -> None:
    """For arguments of Transformer Engine's that must stay None."""
    for name, value in arguments.items():
        if value is not None:
            raise ArgumentError(f"{owner}: {name} is given, but only None is supported")


def refuse_unless(owner: str, name: str, value: object, supported: object) -> None:
    """For an argument of Transformer Engine's that nybble takes with one value only."""
    if value != supported:
        raise ArgumentError(f"{owner}: {name} is {value!r}, but only {supported!r} is supported")


def dtype_name(argument: str, dtype: object) -> str:
    """The name of a floating-point type, given as a name, a PyTorch or NumPy dtype, or a NumPy scalar type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in VALUE_TYPES:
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
