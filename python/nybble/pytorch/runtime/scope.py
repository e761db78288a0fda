"""One entry into `te.autocast`."""

from __future__ import annotations

import contextvars
import math
from typing import TYPE_CHECKING, Any

import torch

from nybble._plan import Plan
from nybble.pytorch.support import autograd_state as autograd

if TYPE_CHECKING:
    from nybble.pytorch.runtime.delayed import DelayedState
    from nybble.recipe import Recipe


class Scope:
    """`plan` is None if the context is disabled. Times are numbers of autograd nodes."""

    __slots__ = (
        "backward_pass",
        "entered",
        "exited",
        "grad_enabled",
        "group",
        "has_evaluated",
        "parent",
        "plan",
        "recipe",
        "recorded",
        "reductions",
    )

    def __init__(self, plan: Plan | None, group: Any, recipe: Recipe | None = None) -> None:
        self.plan = plan
        self.recipe = recipe
        self.group = group
        self.parent = current_scope.get()
        self.backward_pass = autograd.backward_pass_id()
        self.grad_enabled = torch.is_grad_enabled()
        self.entered = autograd.next_node_number()
        self.exited = math.inf
        self.recorded: dict[DelayedState, None] = {}  # an ordered set, used in the outermost scope like the next two
        self.reductions: dict[Any, Plan] = {}  # by group: where a rank owes a collective even if it runs no layer
        self.has_evaluated = False  # a delayed layer has run without recording, which one rank may do alone
        if (
            plan is not None
            and plan.reduce_amax
            and self.backward_pass == -1
            and (self.grad_enabled or plan.calibrating)
        ):
            self.outermost.reductions[group] = plan
            reducing_scopes.add(self.outermost)

    @property
    def outermost(self) -> Scope:
        return self if self.parent is None else self.parent.outermost

    def close(self) -> None:
        self.exited = autograd.next_node_number()
        reducing_scopes.discard(self)

    def forget(self, group: Any) -> None:
        """The amaxes that were to be shared with `group` have been."""
        self.reductions.pop(group, None)
        self.recorded = {state: None for state in self.recorded if state.group is not group}

    def was_open_at(self, node: int) -> bool:
        return self.entered <= node < self.exited


reducing_scopes: set[Scope] = set()
"""The open ones that owe a collective. A GPU's backward pass has a thread of its own, which has no `current_scope`."""

current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("nybble_scope", default=None)
