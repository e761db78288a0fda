"""A layer's amax histories and scales under delayed scaling, and when they update."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from nybble import _core
from nybble._plan import ROLES, Plan
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.parallel.amaxes import roster_of
from nybble.pytorch.runtime.scope import Scope, reducing_scopes
from nybble.pytorch.support import autograd_state as autograd

_HAS_DISTRIBUTED = dist.is_available()


class DelayedState:
    """Rows are the input, the weight and the output gradient, of each expert in turn.

    These are not module buffers, which `model.to(torch.bfloat16)` would round and DDP would overwrite.
    """

    def __init__(self, scale: torch.Tensor, amax_history: torch.Tensor) -> None:
        self.scale = scale
        self.amax_history = amax_history
        self.version = 0  # counts updates
        self.plan: Plan | None = None
        self.group: Any = None
        self.order = 0

    @classmethod
    def fresh(cls, experts: int, length: int, device: torch.device) -> DelayedState:
        with torch.inference_mode(False):  # calibration may come first
            scale = unit_scale(experts, device)
            return cls(scale, scale.new_zeros(len(scale), length))

    @classmethod
    def loaded(cls, experts: int, scale: torch.Tensor, amax_history: torch.Tensor, prefix: str) -> DelayedState:
        rows = experts * len(ROLES)
        if scale.shape != (rows,) or amax_history.ndim != 2 or len(amax_history) != rows or not amax_history.numel():
            raise ShapeError(
                f"{prefix}scale and amax_history have shapes {list(scale.shape)} and {list(amax_history.shape)}, "
                f"expected [{rows}] and [{rows}, length]"
            )
        if not (scale.isfinite() & (scale > 0)).all():
            raise ArgumentError(f"{prefix}scale is {scale.tolist()}, expected positive finite values")
        return cls(*(t.detach().to(torch.float32, copy=True).contiguous() for t in (scale, amax_history)))

    def move_to(self, device: torch.device) -> None:
        if self.scale.device != device:
            with torch.inference_mode(False):
                self.scale, self.amax_history = self.scale.to(device), self.amax_history.to(device)

    def load(self, other: DelayedState) -> DelayedState:
        """Takes the values of `other`, in place if it can, because a CUDA graph holds these addresses."""
        if other.amax_history.shape != self.amax_history.shape:
            return other
        self.scale.copy_(other.scale)
        self.amax_history.copy_(other.amax_history)
        self.version += 1
        return self

    def adopt(self, plan: Plan, group: Any, order: int) -> None:
        """Follows `plan` from now on. A history of another length keeps its newest entries."""
        self.plan, self.group, self.order = plan, group, order
        old = self.amax_history
        if old.shape[1] != plan.history_length:
            self.amax_history = new = old.new_zeros(len(old), plan.history_length)
            kept = min(old.shape[1], plan.history_length) - 1
            new[:, 0] = old[:, 0]
            new[:, new.shape[1] - kept :] = old[:, old.shape[1] - kept :]

    def __reduce__(self) -> tuple[type[DelayedState], tuple[torch.Tensor, torch.Tensor]]:
        return DelayedState, (self.scale, self.amax_history)


def unit_scale(experts: int, device: torch.device) -> torch.Tensor:
    return torch.ones(experts * len(ROLES), dtype=torch.float32, device=device)


def update_scales(states: Iterable[DelayedState], after_backward: bool, scope: Scope | None = None) -> None:
    """A row that has recorded no amax since its last update stays as it is, so updating twice does no harm.

    `scope` is the outermost context, if that is what has ended.
    """
    if _HAS_DISTRIBUTED and dist.is_initialized():
        states, after_backward = _share_amaxes(states, after_backward, scope)
    batches: dict[tuple[Any, torch.device], list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for state in states:
        batches.setdefault((state.plan, state.scale.device), []).append((state.scale, state.amax_history))
        state.version += 1
    for (plan, _), layers in batches.items():
        _core.update_scales(plan.native, layers, after_backward)


def _share_amaxes(
    states: Iterable[DelayedState], after_backward: bool, scope: Scope | None
) -> tuple[Iterable[DelayedState], bool]:
    """Returns the states with those that only other ranks have run, and whether they have the amaxes of gradients."""
    every = dict.fromkeys(states)
    plans = {} if scope is None or scope.has_evaluated else dict(scope.reductions)
    plans |= {state.group: state.plan for state in every if state.plan is not None and state.plan.reduce_amax}
    own = list(every)
    for group in sorted(plans, key=lambda group: "" if group is None else group.group_name):
        roster = roster_of(group)
        members = [state for state in own if state.group is group and state.plan and state.plan.reduce_amax]
        shared, has_gradients, has_idle_rank = roster.share(group, members, plans[group], scope is None)
        every |= dict.fromkeys(shared)
        after_backward |= has_gradients
        if has_idle_rank and scope is not None:
            roster.scopes_with_idle_ranks.append(scope)
        elif has_idle_rank:
            for running in tuple(reducing_scopes):  # the backward pass is inside one, which the idle rank has left
                running.forget(group)
    return every, after_backward


class _Update:
    """The layers that one backward pass has reached. Only that pass keeps it alive, so a failed one leaks nothing."""

    def __init__(self) -> None:
        self.states: dict[DelayedState, None] = {}

    def __call__(self) -> None:
        update_scales(self.states, after_backward=True)


_updates: weakref.WeakValueDictionary[int, _Update] = weakref.WeakValueDictionary()


def update_after_backward(state: DelayedState) -> None:
    backward_pass = autograd.backward_pass_id()
    if backward_pass == -1:
        update_scales([state], after_backward=True)
        return
    is_shared = _HAS_DISTRIBUTED and dist.is_initialized() and state.plan is not None and state.plan.reduce_amax
    if is_shared and roster_of(state.group).keeps_waiting(state):
        return
    update = _updates.get(backward_pass)
    if update is None:
        update = _updates[backward_pass] = _Update()
        autograd.after_backward_pass(update)
    update.states[state] = None
