"""A weight that is quantized once for several micro-batches."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from nybble import _core
from nybble._plan import ROLES, Plan
from nybble.pytorch.functional.operands import Operands, matrices_of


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
        self.kept: tuple[object, Sequence[tuple[torch.Tensor, torch.Tensor]]] | None = None
        self.recorded_amax = False

    def get(
        self,
        plan: Plan,
        operands: Operands,
        refresh: bool,
        seed: int | torch.Tensor,
        scale: torch.Tensor | None,
        history: torch.Tensor | None,
        quantize: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] | None = None,
    ) -> Sequence[tuple[torch.Tensor, torch.Tensor]]:
        """Each expert's row-wise and column-wise buffer. `quantize` makes them for a weight that ranks share."""
        # A weight computed for each call, as by a parametrization, has new memory each time and is never reused.
        sources = [(weakref.ref(w.untyped_storage()), 0 if w.is_inference() else w._version) for w in operands.weights]
        stamp = (plan, sources, _optimizer_steps().count)
        owes_amax = history is not None and not self.recorded_amax  # an evaluation filled the cache
        if refresh or owes_amax or self.kept is None or self.kept[0] != stamp:
            self.recorded_amax = history is not None
            matrices = matrices_of(operands.weights, operands.tokens)
            with torch.inference_mode(False):  # a later training step may save these for backward
                self.kept = (
                    stamp,
                    [
                        quantize(matrix)
                        if quantize
                        else _core.quantize_weight(
                            plan.native, matrix, seed, _rows_of(expert, scale), _rows_of(expert, history)
                        )
                        for expert, matrix in enumerate(matrices)
                    ],
                )
        return self.kept[1]

    def clear(self) -> None:
        self.kept = None


def _rows_of(expert: int, state: torch.Tensor | None) -> torch.Tensor | None:
    return state if state is None or expert == 0 else state[expert * len(ROLES) :]
