"""Activation recompute, and the random states that model-parallel ranks keep apart."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.utils.checkpoint
from torch.utils.checkpoint import noop_context_fn

from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.module.base import default_device
from nybble.pytorch.runtime.scope import Scope, current_scope
from nybble.pytorch.support.generators import borrowed_generator, global_generator

__all__ = ["CudaRNGStatesTracker", "activation_recompute_forward", "checkpoint", "prepare_te_modules_for_fsdp"]

Tensor = torch.Tensor
Context = contextlib.AbstractContextManager[Any]


class CudaRNGStatesTracker:
    """Named random states of the layers' default device: the current GPU, or without one the CPU."""

    def __init__(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forgets every state."""
        self.states_, self.seeds_ = {}, set()

    def get_states(self) -> dict[str, Tensor]:
        """A snapshot, which later draws do not change."""
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        """Takes what `get_states` gave."""
        check_type("states", states, Mapping)
        self.states_ = dict(states)

    def add(self, name: str, seed: int) -> None:
        """Starts a state from `seed`. Neither the name nor the seed may be in use."""
        check_type("seed", seed, int)
        if seed in self.seeds_:
            raise ArgumentError(f"CudaRNGStatesTracker: seed is {seed}, which another state has")
        if name in self.states_:
            raise ArgumentError(f"CudaRNGStatesTracker: name is {name!r}, which another state has")
        self.states_[name] = torch.Generator(global_generator(default_device()).device).manual_seed(seed).get_state()
        self.seeds_.add(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Inside, PyTorch's global generator draws from the named state. Its own state does not move."""
        if name not in self.states_:
            raise ArgumentError(f"CudaRNGStatesTracker: name is {name!r}, expected one of {list(self.states_)}")
        with borrowed_generator(default_device()) as generator:
            generator.set_state(self.states_[name])
            try:
                yield
            finally:
                self.states_[name] = generator.get_state()


def _snapshot(states: Mapping[str, Any]) -> dict[str, Any]:
    """Megatron-LM's tracker may hand out its live generators."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state for name, state in states.items()
    }


class _Region:
    """Runs `call` once as it is, and from then on as a recompute: under the first run's recipe and tracked states."""

    def __init__(self, call: Callable[..., Any], tracker: Any, contexts: tuple[Context, Context]) -> None:
        self.call = call
        self.tracker = tracker
        self.contexts = contexts
        self.scope = current_scope.get()
        self.states = {} if tracker is None else _snapshot(tracker.get_states())
        self.has_run = False

    def __call__(self, *values: Any) -> Any:
        is_recompute, self.has_run = self.has_run, True
        with self._as_at_first() if is_recompute else contextlib.nullcontext(), self.contexts[is_recompute]:
            return self.call(*values)

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        # Layers find their own recipe and scales again. This is for code around them that asks which is in force.
        first = self.scope
        scope = Scope(None, None) if first is None else Scope(first.plan, first.group, first.recipe)
        with contextlib.ExitStack() as stack:
            stack.callback(current_scope.reset, current_scope.set(scope))
            if self.tracker is not None:
                stack.callback(self.tracker.set_states, self.tracker.get_states())
                self.tracker.set_states(_snapshot(self.states))
            yield


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: Any = None,
    context_fn: Callable[[], tuple[Context, Context]] = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which keeps only its arguments and runs again during the backward pass.

    The second run has the first one's recipe, scales, `torch.autocast` and random state, so no result changes.

    Args:
        use_reentrant: As in `torch.utils.checkpoint`. In either mode `function` may take keywords, and its parameters
            get gradients even if no argument needs one.
        get_rng_state_tracker: Gives a `CudaRNGStatesTracker`, whose states are restored too.
        context_fn: Gives two contexts, for the first run and for the recompute.
        determinism_check, debug: Those of `torch.utils.checkpoint`, when it is not reentrant.
        distribute_saved_activations, tp_group: Hints that change no result, and do nothing.
    """
    if not callable(function):
        raise ArgumentTypeError(f"checkpoint: function is a {type(function).__name__}, expected a module or a function")
    if not torch.is_grad_enabled():
        with context_fn()[0]:
            return function(*args, **kwargs)

    # As inputs of the checkpoint, keywords' tensors get their gradients in reentrant mode too.
    count, names, values = len(args), tuple(kwargs), (*args, *kwargs.values())

    def call(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    run = torch.utils.checkpoint.checkpoint
    if torch.compiler.is_compiling() and get_rng_state_tracker is None:  # the compiler recomputes by itself
        contexts: dict[str, Any] = {} if context_fn is noop_context_fn else {"context_fn": context_fn}
        return run(call, *values, use_reentrant=False, **contexts)
    tracker = None if get_rng_state_tracker is None else get_rng_state_tracker()
    if use_reentrant and any(isinstance(value, Tensor) and value.requires_grad for value in values):
        return run(_Region(call, tracker, context_fn()), *values, use_reentrant=True)
    region = _Region(call, tracker, noop_context_fn())
    return run(
        region, *values, use_reentrant=False, context_fn=context_fn, determinism_check=determinism_check, debug=debug
    )


def activation_recompute_forward(activation_recompute: bool = False, recompute_phase: bool = False) -> Context:
    """Megatron-LM marks its own checkpoints with this. It does nothing, since layers notice a recompute themselves."""
    return contextlib.nullcontext()


def prepare_te_modules_for_fsdp(fsdp_root: torch.nn.Module) -> None:
    """Does nothing. In Transformer Engine it shares saved activations among ranks, which changes no result."""
