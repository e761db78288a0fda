"""Calls into C++ that are plain functions in eager mode and PyTorch operators wherever something traces them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from nybble.pytorch._autograd_state import dispatch_mode_count

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])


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
            if torch.compiler.is_compiling() or dispatch_mode_count() or first.is_meta:
                return traced(first, *others)
            return function(first, *others)

        return cast(FunctionT, call)

    return decorate
