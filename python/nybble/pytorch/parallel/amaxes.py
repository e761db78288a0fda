"""Shares the amaxes of delayed scaling, for all layers in one collective, although ranks may run different layers.

The ranks of a group keep a roster of the layers that any of them has run, and a rank sends zeros for those that it has
skipped. A layer that is not yet listed takes two more collectives, once. Ranks know a layer by the order of building.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist

from nybble._plan import ROLES, Plan
from nybble.pytorch.parallel import collectives
from nybble.pytorch.support import autograd_state as autograd

if TYPE_CHECKING:
    from nybble.pytorch.runtime.delayed import DelayedState
    from nybble.pytorch.runtime.scope import Scope
    from nybble.pytorch.runtime.state import LayerState

Tensor = torch.Tensor


class _Layers:
    def __init__(self) -> None:
        self.built = 0
        self.by_order: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()

    def add(self, layer: LayerState) -> int:
        """Returns its order."""
        self.built += 1
        self.by_order[self.built] = layer
        return self.built


layers = _Layers()


class _Entry(NamedTuple):
    order: int  # on this rank
    rows: int


class _Header(NamedTuple):
    """Comes back as the maximum over the ranks."""

    unlisted: int
    is_idle: int
    has_gradients: int


def _aligned(reports: Sequence[Sequence[_Entry]], built: Sequence[int], rank: int) -> list[_Entry]:
    """The union of each rank's new layers, in this rank's numbers.

    If ranks have built unequal numbers of layers, the others may have come before these or after them. The reading
    under which the ranks agree best is taken.
    """
    readings = [[0] * len(built)]
    if len(set(built)) > 1:
        readings.append(list(built))
        if all(reports):
            readings.append([report[0].order for report in reports])

    def union(origins: Sequence[int]) -> list[_Entry]:
        pairs = zip(reports, origins, strict=True)
        return sorted(
            {_Entry(order - origin + origins[rank], rows) for report, origin in pairs for order, rows in report}
        )

    return min(map(union, readings), key=len)


class Roster:
    """What the ranks of one group have agreed on."""

    def __init__(self, group: Any) -> None:
        self.entries: list[_Entry] = []
        self.on_gpu = "nccl" in dist.get_backend_config(group)
        # A rank that ran no layer has no backward pass to meet the others in, so their gradients' amaxes wait.
        self.scopes_with_idle_ranks: collections.deque[Scope] = collections.deque(maxlen=64)
        self.waiting: dict[DelayedState, None] = {}
        self.defers_gradients = False  # they always wait
        self.last_plan: Plan | None = None

    def keeps_waiting(self, state: DelayedState) -> bool:
        """For a layer in a backward pass: whether its amaxes are left for the next collective."""
        node = autograd.running_node_number()
        if not (self.defers_gradients or any(scope.was_open_at(node) for scope in self.scopes_with_idle_ranks)):
            return False
        self.waiting[state] = None
        return True

    def share(
        self, group: Any, states: Sequence[DelayedState], plan: Plan, after_backward: bool
    ) -> tuple[list[DelayedState], bool, bool]:
        """The states that any rank has run; whether they have gradients' amaxes; and whether a rank ran none."""
        own = {state.order: state for state in (*self.waiting, *states)}
        listed = {entry.order for entry in self.entries}
        unlisted = sorted(_Entry(order, len(state.scale)) for order, state in own.items() if order not in listed)
        header = _Header(len(unlisted), not states, after_backward or bool(self.waiting))
        self.waiting, self.last_plan = {}, plan

        shared = self._exchange(group, own, header)
        if self.on_gpu and torch.cuda.is_current_stream_capturing():  # a CUDA graph runs the same layers every time
            return self._deliver(own, shared, None, plan, group), bool(header.has_gradients), False
        words = shared.tolist()
        found = _Header(*words[: len(header)])
        if found.unlisted:
            self._enlist(group, unlisted, found.unlisted)
            shared = self._exchange(group, own, header)
            words = shared.tolist()
        return self._deliver(own, shared, words, plan, group), bool(found.has_gradients), bool(found.is_idle)

    @property
    def _device(self) -> torch.device:
        return torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")

    def _exchange(self, group: Any, own: dict[int, DelayedState], header: _Header) -> Tensor:
        """The header and each entry's newest amaxes, as integers, so that a NaN wins."""
        device = self._device
        words = [torch.full((1,), int(field), dtype=torch.int32, device=device) for field in header]
        for order, rows in self.entries:
            state = own.get(order)
            is_own = state is not None and len(state.scale) == rows
            words.append(_newest(state).to(device) if state and is_own else words[0].new_zeros(rows))
        shared = torch.cat(words)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return shared

    def _enlist(self, group: Any, unlisted: Sequence[_Entry], most: int) -> None:
        """Adds every rank's new layers, and drops those that no rank still has."""
        alive = [entry.order in layers.by_order for entry in self.entries]
        report = [number for entry in unlisted for number in entry] + [0, 0] * (most - len(unlisted))
        message = torch.tensor([[layers.built, *alive, *report]], device=self._device)
        messages = collectives.all_gather(message, group or dist.group.WORLD)().tolist()
        start = 1 + len(alive)
        reports = [[_Entry(*m[i : i + 2]) for i in range(start, len(m), 2) if m[i]] for m in messages]
        self.entries = [entry for i, entry in enumerate(self.entries, 1) if any(m[i] for m in messages)]
        self.entries += _aligned(reports, [m[0] for m in messages], dist.get_rank(group))

    def _deliver(
        self, own: dict[int, DelayedState], shared: Tensor, words: list[int] | None, plan: Plan, group: Any
    ) -> list[DelayedState]:
        states, amaxes = [], []
        start = len(_Header._fields)
        for order, rows in self.entries:
            state, span = own.get(order), slice(start, start + rows)
            start += rows
            if state is None and words and any(words[span]) and (layer := layers.by_order.get(order)) is not None:
                state = layer.skipped(plan, shared.device, group) if layer.experts * len(ROLES) == rows else None
            if state is not None and len(state.scale) == rows:
                states.append(state)
                amaxes.append(shared[span])
        if states:
            torch._foreach_copy_([_newest(state) for state in states], amaxes)
        return states


def _newest(state: DelayedState) -> Tensor:
    return state.amax_history.view(torch.int32)[:, 0]


_rosters: weakref.WeakKeyDictionary[Any, Roster] = weakref.WeakKeyDictionary()


def roster_of(group: Any) -> Roster:
    """None stands for all ranks."""
    group = group or dist.group.WORLD
    if group not in _rosters:
        _rosters[group] = Roster(group)
    return _rosters[group]
