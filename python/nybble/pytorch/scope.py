"""One entry into `te.autocast`."""

from __future__ import annotations

import contextvars
import math
from typing import TYPE_CHECKING, Any

import torch

from nybble._plan import Plan
from nybble.pytorch import _autograd_state as autograd

if TYPE_CHECKING:
    from nybble.pytorch.delayed import DelayedState
    from nybble.recipe import Recipe


class Scope:
    """`plan` is None if the context is disabled. Times are numbers of autograd nodes."""

    __slots__ = ("backward_pass", "entered", "exited", "grad_enabled", "group", "parent", "plan", "recipe", "recorded")

    def __init__(self, plan: Plan | None, group: Any, recipe: Recipe | None = None) -> None:
        self.plan = plan
        self.recipe = recipe
        self.group = group
        self.parent = current_scope.get()
        self.backward_pass = autograd.backward_pass_id()
        self.grad_enabled = torch.is_grad_enabled()
        self.entered = autograd.next_node_number()
        self.exited = math.inf
        self.recorded: dict[DelayedState, None] = {}  # an ordered set, used in the outermost scope

    @property
    def outermost(self) -> Scope:
        return self if self.parent is None else self.parent.outermost

    def was_open_at(self, node: int) -> bool:
        return self.entered <= node < self.exited


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("nybble_scope", default=None)
