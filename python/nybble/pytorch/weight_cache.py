"""A weight that is quantized once for several micro-batches."""

from __future__ import annotations

import functools
import weakref

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nybble import _core
from nybble._plan import Plan


class _OptimizerSteps:
    """Counts the steps of all optimizers, since some write to a weight without raising its version."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._add_one)

    def _add_one(self, *_: object) -> None:
        self.count += 1


_optimizer_steps = functools.cache(_OptimizerSteps)


class WeightCache:
    """The buffers hold their own scales, so they decode rightly after delayed scaling has moved on."""

    def __init__(self) -> None:
        self.kept: tuple[object, tuple[torch.Tensor, torch.Tensor]] | None = None
        self.recorded_amax = False

    def get(
        self,
        plan: Plan,
        weight: torch.Tensor,
        refresh: bool,
        seed: int | torch.Tensor,
        scale: torch.Tensor | None,
        history: torch.Tensor | None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # A weight computed for each call, as by a parametrization, has new memory each time and is never reused.
        memory = weakref.ref(weight.untyped_storage())
        stamp = (plan, memory, 0 if weight.is_inference() else weight._version, _optimizer_steps().count)
        owes_amax = history is not None and not self.recorded_amax  # an evaluation filled the cache
        if refresh or owes_amax or self.kept is None or self.kept[0] != stamp:
            self.recorded_amax = history is not None
            with torch.inference_mode(False):  # a later training step may save these for backward
                self.kept = stamp, _core.quantize_weight(plan.native, weight, seed, scale, history)
        return self.kept[1]

    def clear(self) -> None:
        self.kept = None
