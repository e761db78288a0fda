"""All that nybble asks of autograd beyond its public interface."""

import torch

backward_pass_id = torch._C._current_graph_task_id
"""A number for the backward pass that this thread is running, or -1."""

next_node_number = torch._C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get. It only grows, so it serves as a clock."""

_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_forward_mode_enabled = torch._C._is_fwd_grad_enabled


def running_node_number() -> int:
    return int(torch._C._current_autograd_node()._sequence_nr())


def has_saved_tensor_hooks() -> bool:
    """True in a non-reentrant checkpoint, and in its recompute."""
    return _saved_tensor_hooks(False) is not None


def is_inside_function() -> bool:
    """True in the forward of an `autograd.Function`, as of a reentrant checkpoint. False under a plain `no_grad`."""
    return not _forward_mode_enabled() and not torch.is_inference_mode_enabled()


after_backward_pass = torch.autograd.Variable._execution_engine.queue_callback
