"""What the thin wrappers of C++ operations share: how they appear to a tracer, and checks of their arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.support.autograd_state import dispatch_mode_count
from nybble.pytorch.support.dtypes import DTYPE_NAMES

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


def is_traced(x: torch.Tensor) -> bool:
    """Whether a call on `x` has to go through an operator, as C++ would find no memory or a tracer would miss it."""
    return torch.compiler.is_compiling() or dispatch_mode_count() > 0 or x.is_meta


def is_integer(value: object) -> bool:
    """A symbolic size is one too, and PyTorch 2.10 cannot trace `hasattr` on it."""
    return isinstance(value, int | torch.SymInt) or hasattr(value, "__index__")


def operator(shapes: Callable[..., Any], mutates: Sequence[str] = ()) -> Callable[[FunctionT], FunctionT]:
    """For a function of positional arguments, the first a tensor. It records no gradient.

    Args:
        shapes: Takes the same arguments, and returns empty results.
        mutates: The names of the arguments that it writes to.
    """

    def decorate(function: FunctionT) -> FunctionT:
        traced = torch.library.custom_op(f"nybble::{function.__name__.lstrip('_')}", function, mutates_args=mutates)
        traced.register_fake(shapes)

        @functools.wraps(function)
        def call(first: torch.Tensor, *others: Any) -> Any:
            return traced(first, *others) if is_traced(first) else function(first, *others)

        return cast(FunctionT, call)

    return decorate


def check_values(op: str, name: str, tensor: torch.Tensor, ndim: int | None = None) -> None:
    check_type(name, tensor, torch.Tensor)
    if tensor.dtype not in DTYPE_NAMES:
        raise ArgumentTypeError(f"{op}: {name} is {tensor.dtype}, expected float32, bfloat16 or float16")
    if ndim is not None and tensor.ndim != ndim:
        raise ShapeError(f"{op}: {name} has shape {list(tensor.shape)}, expected {ndim} dimensions")


def check_integers(op: str, name: str, tensor: torch.Tensor) -> None:
    check_type(name, tensor, torch.Tensor)
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise ArgumentTypeError(f"{op}: {name} is {tensor.dtype}, expected integers")


def check_shape(op: str, name: str, tensor: torch.Tensor, shape: Sequence[int], device: torch.device) -> None:
    if tensor.shape != tuple(shape):
        raise ShapeError(f"{op}: {name} has shape {list(tensor.shape)}, expected {list(shape)}")
    if tensor.device != device:
        raise ArgumentError(f"{op}: {name} is on device {tensor.device}, expected {device}")


def refuse_second_derivative(op: str) -> None:
    """Call it first in a backward pass."""
    if torch.is_grad_enabled():
        raise ArgumentError(f"create_graph=True is not supported: {op} has no second derivative")
