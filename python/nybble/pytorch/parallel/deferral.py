"""One collective for each step of delayed scaling, where there are usually two."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.parallel.amaxes import roster_of
from nybble.pytorch.runtime.delayed import update_scales
from nybble.pytorch.runtime.scope import Scope, current_scope


@contextlib.contextmanager
def share_amaxes_once(group: Any = None) -> Iterator[None]:
    """For a run of training steps: the gradients' amaxes travel with the next forward pass's, and so still in time.

    Every rank of `group`, the `amax_reduction_group`, enters it. Leaving it shares those of the last step, so save
    checkpoints outside it: inside, ranks hold unequal amaxes between steps.
    """
    if group is not None:
        check_type("group", group, dist.ProcessGroup)
    if current_scope.get() is not None:
        raise ArgumentError("share_amaxes_once is inside te.autocast, expected it around whole steps")
    if not (dist.is_available() and dist.is_initialized()):
        yield
        return
    roster = roster_of(group)
    was_deferring, roster.defers_gradients = roster.defers_gradients, True
    try:
        yield
    finally:
        roster.defers_gradients = was_deferring
    if roster.last_plan is not None:  # as after a context in which no rank ran a layer
        scope = Scope(None, group)
        scope.reductions[group] = roster.last_plan
        scope.close()
        update_scales([], after_backward=False, scope=scope)
