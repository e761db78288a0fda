"""All that nybble asks of autograd beyond its public interface."""

from __future__ import annotations

import inspect
import weakref
from typing import TypeVar

import torch

FunctionT = TypeVar("FunctionT", bound=type[torch.autograd.Function])

backward_pass_id = torch._C._current_graph_task_id
"""A number for the backward pass that this thread is running, or -1."""

next_node_number = torch._C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get. It only grows, so it serves as a clock."""

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_mode_enabled = torch._C._is_fwd_grad_enabled


dispatch_mode_count = torch._C._len_torch_dispatch_stack
"""Above 0 under a tracer such as `make_fx`, which sees operators and nothing else."""


def running_node_number() -> int:
    return int(torch._C._current_autograd_node()._sequence_nr())


def checkpoint_region() -> weakref.ref[object] | None:
    """Stands for the innermost non-reentrant checkpoint or recompute, or other saved-tensor hooks, if there are any."""
    hooks = _saved_tensor_hooks(False)
    return None if hooks is None else weakref.ref(hooks[0] if inspect.isfunction(hooks[0]) else type(hooks[0]))


def is_inside_function() -> bool:
    """True in the forward of an `autograd.Function`, as of a reentrant checkpoint. False under a plain `no_grad`."""
    return not _forward_mode_enabled() and not torch.is_inference_mode_enabled()


after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback


def with_direct_backward(function: FunctionT) -> FunctionT:
    """Has the engine call an `autograd.Function`'s `backward` without two Python calls that look it up."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return function
