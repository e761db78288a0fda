"""Lets a checkpoint's recompute find the recipe and the scales of the calls that it repeats.

`torch.utils.checkpoint` runs a layer again during the backward pass, outside `te.autocast` and after the scales have
moved on. So a layer that may be under a checkpoint logs its calls by autograd's node numbers. The number of the node
that asks for a recompute picks the region's first call, and the others follow in order.
"""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from typing import NamedTuple

import torch

from nybble._plan import Plan
from nybble.errors import NybbleError
from nybble.pytorch.runtime.scope import Scope
from nybble.pytorch.support import autograd_state as autograd

MAX_CALLS = 1024
MAX_SCALE_UPDATES = 256


class How(NamedTuple):
    """How a call ran. `version` counts the updates that led to `scale`."""

    plan: Plan | None
    scale: torch.Tensor | None
    version: int
    recorded_amax: bool


class _Entry(NamedTuple):
    how: How
    node: int
    clock: object  # each thread numbers its nodes on its own
    region: weakref.ref[object] | None  # the hook of a non-reentrant checkpoint
    scope: Scope | None

    def was_open_at(self, node: int) -> bool:
        return self.scope is not None and self.scope.outermost.was_open_at(node)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.clock = object()


_thread = _Thread()


class _Calls:
    def __init__(self) -> None:
        self.entries: collections.deque[_Entry] = collections.deque()
        self.has_forgotten = False

    def add(self, how: How, scope: Scope | None) -> None:
        entries = self.entries
        if how.scale is not None:
            last = entries[-1].how if entries else None
            reusable = last is not None and last.scale is not None and last.version == how.version
            how = how._replace(scale=last.scale if last and reusable else how.scale.clone())
        entries.append(_Entry(how, autograd.next_node_number(), _thread.clock, autograd.checkpoint_region(), scope))
        while len(entries) > MAX_CALLS or entries[0].how.version < how.version - MAX_SCALE_UPDATES:
            entries.popleft()
            self.has_forgotten = True

    def repeated_by(self, node: int) -> list[How]:
        """The calls from the first that `node` repeats."""
        later: list[_Entry] = []
        earlier = itertools.takewhile(lambda entry: entry.clock is self.entries[-1].clock, reversed(self.entries))
        before = None
        for entry in earlier:
            if entry.node <= node:
                before = entry
                break
            later.insert(0, entry)
        if before is None and self.has_forgotten and len(later) == len(self.entries):
            raise NybbleError(
                f"a checkpointed layer had over {MAX_CALLS} calls or {MAX_SCALE_UPDATES} scale updates between a "
                "forward pass and its backward pass"
            )
        # A reentrant checkpoint is one node, made before its calls. Any other is entered from its last node or, now
        # and then, from one that precedes this layer's call under the same context.
        is_reentrant = autograd.checkpoint_region() is None
        if before is not None and not (
            later and (is_reentrant or later[0].was_open_at(node) > before.was_open_at(node))
        ):
            same_region = itertools.takewhile(
                lambda entry: before.region is not None and entry.region is before.region, earlier
            )
            later = [*reversed(list(same_region)), before, *later]
        return [entry.how for entry in later]

    def __call__(self) -> None:
        self.entries.clear()


class CallLog:
    def __init__(self) -> None:
        self.forward = _Calls()
        # A reentrant checkpoint runs a backward pass of its own over what it has recomputed, where more checkpoints
        # may be. Each outer pass keeps its entry alive, and empties it when it ends.
        self.recomputed: weakref.WeakValueDictionary[int, _Calls] = weakref.WeakValueDictionary()
        self.recompute: tuple[object, ...] = ()
        self.remaining: list[How] = []

    def original(self, advance: bool) -> How | None:
        """The next call that the running backward pass is repeating, if it is repeating any."""
        this_pass, node = autograd.backward_pass_id(), autograd.running_node_number()
        recompute = this_pass, node, autograd.checkpoint_region()
        if recompute != self.recompute:
            outer = [calls for number, calls in sorted(self.recomputed.items()) if number < this_pass and calls.entries]
            self.recompute, self.remaining = recompute, (outer[-1] if outer else self.forward).repeated_by(node)
        if not self.remaining:
            return None
        return self.remaining.pop(0) if advance and len(self.remaining) > 1 else self.remaining[0]

    def add_recomputed(self, how: How) -> None:
        calls = self.recomputed.get(autograd.backward_pass_id())
        if calls is None:
            calls = self.recomputed[autograd.backward_pass_id()] = _Calls()
            autograd.after_backward_pass(calls)
        calls.add(how, None)
