"""Lets a checkpoint's recompute find the recipe and the scales of the call that it repeats.

`torch.utils.checkpoint` runs a layer again during the backward pass, outside `te.autocast` and after the scales have
moved on. So a layer that may be under a checkpoint logs its calls by autograd's node numbers, and the number of the
node that is asking for the recompute picks the entry.
"""

from __future__ import annotations

import collections
import dataclasses
import weakref

import torch

from nybble._plan import Plan
from nybble.errors import NybbleError
from nybble.pytorch import _autograd_state as autograd
from nybble.pytorch.scope import Scope

MAX_ENTRIES = 1024


@dataclasses.dataclass(slots=True)
class Entry:
    """Consecutive calls that ran in the same way, from node number `first` to `last`."""

    scope: Scope | None
    plan: Plan | None
    scale: torch.Tensor | None
    version: int
    first: int
    last: int

    def plan_to_repeat(self) -> Plan | None:
        """The plan, leaving out contexts that began inside a reentrant checkpoint and will begin again."""
        scope = self.scope
        if scope is None or autograd.has_saved_tensor_hooks():
            return self.plan
        node = autograd.running_node_number()
        while scope is not None and scope.entered > node:
            scope = scope.parent
        return None if scope is None else scope.plan


class _Recomputes:
    """The calls that one backward pass has repeated. A reentrant checkpoint among them runs a pass of its own, whose
    nodes were numbered by this pass's thread: on a GPU, not the thread of the forward pass."""

    def __init__(self) -> None:
        self.entries: collections.deque[Entry] = collections.deque(maxlen=MAX_ENTRIES)

    def __call__(self) -> None:
        self.entries.clear()


class CallLog:
    def __init__(self) -> None:
        self.entries: collections.deque[Entry] = collections.deque(maxlen=MAX_ENTRIES)
        # By backward pass, which alone keeps each alive.
        self.recomputes: weakref.WeakValueDictionary[int, _Recomputes] = weakref.WeakValueDictionary()

    def add(self, scope: Scope | None, plan: Plan | None, scale: torch.Tensor | None, version: int) -> None:
        _append(self.entries, scope, plan, scale, version)

    def add_recompute(self, plan: Plan | None, original: Entry) -> None:
        backward_pass = autograd.backward_pass_id()
        recomputes = self.recomputes.get(backward_pass)
        if recomputes is None:
            recomputes = self.recomputes[backward_pass] = _Recomputes()
            autograd.after_backward_pass(recomputes)
        _append(recomputes.entries, None, plan, original.scale, original.version)

    def original(self) -> Entry | None:
        """The call that the running backward pass is repeating."""
        this_pass = autograd.backward_pass_id()
        outer = [
            found.entries for number, found in sorted(self.recomputes.items()) if number < this_pass and found.entries
        ]
        entries = outer[-1] if outer else self.entries
        node = autograd.running_node_number()
        before = after = None
        for entry in reversed(entries):
            after = entry if entry.last > node else after
            if entry.first <= node:
                before = entry
                break
        if before is None and len(entries) == MAX_ENTRIES:
            raise NybbleError(f"a checkpointed layer ran in over {MAX_ENTRIES} contexts before this backward pass")
        if before is None or after is None:
            return before or after
        # A reentrant checkpoint is one node, made before its calls. Any other is entered from its last node, or now
        # and then from one that precedes this layer's call under the same context.
        if not autograd.has_saved_tensor_hooks() or (_is_open(after, node) and not _is_open(before, node)):
            return after
        return before


def _append(
    entries: collections.deque[Entry], scope: Scope | None, plan: Plan | None, scale: torch.Tensor | None, version: int
) -> None:
    now = autograd.next_node_number()
    newest = entries[-1] if entries else None
    if newest is not None and newest.scope is scope and newest.plan is plan and newest.version == version:
        newest.last = now
    else:
        entries.append(Entry(scope, plan, None if scale is None else scale.clone(), version, now, now))


def _is_open(entry: Entry, node: int) -> bool:
    return entry.scope is not None and entry.scope.outermost.was_open_at(node)
