"""Contexts inside a function that `torch.compile` is tracing.

These calls run while it traces, and it sees only their results. So a context may also be where it forbids side effects,
as inside a checkpoint.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from nybble._plan import plan_for
from nybble.errors import NybbleError

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

_keys_by_trace: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def only_inlined(function: FunctionT) -> FunctionT:
    """Keeps the compiler from taking `function` on its own, as it would where its caller runs eagerly."""
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: FunctionT) -> FunctionT:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _keys() -> list[str]:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return _keys_by_trace.setdefault(InstructionTranslator.current_tx(), [])


@run_while_tracing
def enter_traced(key: str) -> None:
    """`key` is that of a plan, or "" for a disabled context."""
    _keys().append(key)


@run_while_tracing
def exit_traced() -> None:
    if not _keys():
        raise NybbleError("under torch.compile, te.autocast must be entered and left by one `with` statement")
    _keys().pop()


@run_while_tracing
def innermost_traced_key() -> str | None:
    return _keys()[-1] if _keys() else None


@run_while_tracing
def quantizes_backward(key: str) -> bool:
    return bool(key) and plan_for(key).quantizes_backward
