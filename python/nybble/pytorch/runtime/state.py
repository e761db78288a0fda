"""All that a quantizing layer remembers, and how each of its calls is to run."""

from __future__ import annotations

import functools
import logging
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nybble._plan import Plan
from nybble.errors import NybbleError
from nybble.pytorch.functional.weight_cache import WeightCache
from nybble.pytorch.functional.weight_gradients import WeightGradients
from nybble.pytorch.parallel import amaxes
from nybble.pytorch.runtime.delayed import DelayedState, unit_scale, update_after_backward
from nybble.pytorch.runtime.replay import CallLog, How
from nybble.pytorch.runtime.scope import Scope, current_scope
from nybble.pytorch.runtime.tracing import innermost_traced_key
from nybble.pytorch.support import autograd_state as autograd

Tensor = torch.Tensor

_states: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()


@functools.cache
def _report_unscaled() -> None:
    logging.getLogger("nybble").warning(
        "a layer that has no delayed scales yet runs without gradients, so it casts unscaled and learns none: train "
        "it, run it once with calibrating=True, or use Float8CurrentScaling"
    )


class Call(NamedTuple):
    """How one forward call runs. The tensors are those of delayed scaling, and no history means no recording."""

    plan: Plan
    scale: Tensor | None = None
    history: Tensor | None = None
    is_recompute: bool = False


class LayerState:
    """Give each matrix product of a layer one, and pass it to every call of `linear`.

    Args:
        experts: Of a grouped product. Each has its own scales.
        parameters: A module's `_parameters`, and the names of the product's weights there. A compiled backward pass
            finds the weights in this way, and needs them only to accumulate or defer their gradients.
    """

    def __init__(
        self,
        delayed: DelayedState | None = None,
        experts: int = 1,
        parameters: tuple[Mapping[str, Any], Sequence[str]] | None = None,
    ) -> None:
        self.delayed = delayed
        self.experts = experts
        self.parameters = parameters
        self.weight_gradients = WeightGradients()
        self.log = CallLog()
        self.weight_cache = WeightCache()
        self.order = amaxes.layers.add(self)  # the same on every rank that builds its layers in the same order
        number = uuid.uuid4().int >> 65  # means nothing in another process
        _states[number] = self
        with torch.inference_mode(False):
            # A compiled graph takes this as an input, so that one graph serves every layer of a shape.
            self.handle = torch.tensor(number, device="cpu")
            # A compiler drops a backward pass that returns no gradient, so one with side effects returns this one's.
            self.anchor = torch.zeros(0, dtype=torch.float32, device="cpu", requires_grad=True)

    @staticmethod
    def of(handle: Tensor, plan: Plan | None) -> LayerState:
        """An exported program can outlive its layers, which only delayed scaling needs."""
        state = _states.get(int(handle))
        if state is None and plan is not None and plan.history_length:
            raise NybbleError(
                "this program was exported under delayed scaling, whose scales were in the original model"
            )
        return state or LayerState()

    def create_scales(self, plan: Plan, device: torch.device) -> None:
        self._delayed_for(plan, device, self._group())

    def skipped(self, plan: Plan, device: torch.device, group: Any) -> DelayedState:
        """The scales of a layer that only other ranks have run. `plan` and `device` count only if it has none yet."""
        if self.delayed is not None:
            plan, device = self.delayed.plan or plan, self.delayed.scale.device
        return self._delayed_for(plan, device, group)

    def weights(self) -> list[Tensor]:
        if self.parameters is None or any(name not in self.parameters[0] for name in self.parameters[1]):
            raise NybbleError(
                "under torch.compile, fuse_wgrad_accumulation and delay_wgrad_compute need weights that are parameters"
            )
        return [self.parameters[0][name] for name in self.parameters[1]]

    def __reduce__(self) -> tuple[type[LayerState], tuple[Any, ...]]:
        return LayerState, (self.delayed, self.experts, self.parameters)

    def begin(
        self, device: torch.device, grad_enabled: bool, training: bool, traced_plan: Plan | None = None
    ) -> Call | None:
        """Decides how a forward call runs: None means unquantized."""
        scope = current_scope.get()
        plan, original = self._plan(scope, advance=True)
        plan = traced_plan or plan
        if original is not None:
            return self._recompute(original._replace(plan=plan), device, grad_enabled)

        inside_function = autograd.is_inside_function()
        call = None if plan is None else Call(plan)
        if plan is not None and plan.history_length:
            # A reentrant checkpoint trains with gradients off. Unless that is plain here, its recompute records.
            hidden = inside_function and training and scope is not None and scope.outermost.grad_enabled
            call = self._delayed_call(plan, device, recording=grad_enabled or hidden or plan.calibrating)
        if inside_function or autograd.checkpoint_region() is not None:
            version = -1 if self.delayed is None else self.delayed.version
            self.log.forward.add(
                How(plan, call and call.scale, version, call is None or call.history is not None), scope
            )
        return call

    def _plan(self, scope: Scope | None, advance: bool) -> tuple[Plan | None, How | None]:
        """The plan in force, and in a recompute how the call first ran."""
        backward_pass = autograd.backward_pass_id()
        original = None if backward_pass == -1 else self.log.original(advance)
        if original is not None and (scope is None or scope.backward_pass != backward_pass):
            return original.plan, original
        return None if scope is None else scope.plan, original

    def _recompute(self, how: How, device: torch.device, grad_enabled: bool) -> Call | None:
        plan, history = how.plan, None
        if plan is not None and plan.history_length and grad_enabled:
            delayed = self._delayed_for(plan, device, self._group())
            history = None if how.recorded_amax else delayed.amax_history
            update_after_backward(delayed)  # of the outer pass, as a reentrant checkpoint runs its own
        self.log.add_recomputed(how._replace(recorded_amax=how.recorded_amax or history is not None))
        if plan is None:
            return None
        scale = (unit_scale(self.experts, device) if how.scale is None else how.scale) if plan.history_length else None
        return Call(plan, scale, history, is_recompute=True)

    def _group(self) -> Any:
        scope = current_scope.get()
        return self.delayed and self.delayed.group if scope is None else scope.group

    def _delayed_call(self, plan: Plan, device: torch.device, recording: bool) -> Call:
        scope = current_scope.get()
        if not recording:
            if scope is not None:
                scope.outermost.has_evaluated = True
            if self.delayed is None:
                if self.experts:
                    _report_unscaled()
                return Call(plan, unit_scale(self.experts, device))
            self.delayed.move_to(device)
            return Call(plan, self.delayed.scale)
        delayed = self._delayed_for(plan, device, self._group())
        if scope is not None:
            scope.outermost.recorded[delayed] = None
        return Call(plan, delayed.scale, delayed.amax_history)

    def _delayed_for(self, plan: Plan, device: torch.device, group: Any) -> DelayedState:
        delayed = self.delayed = self.delayed or DelayedState.fresh(self.experts, plan.history_length, device)
        delayed.move_to(device)
        if delayed.plan is not plan or delayed.group is not group:
            delayed.adopt(plan, group, self.order)
        return delayed

    def is_quantizing(self) -> bool:
        """Whether a recipe is in force. If not, this counts as the layer's call, and no call of `linear` may follow."""
        if torch.compiler.is_compiling() or autograd.dispatch_mode_count():
            return bool(self.traced_key())
        if self._plan(current_scope.get(), advance=False)[0] is not None:
            return True
        return self.begin(self.handle.device, False, False) is not None

    def traced_key(self) -> str:
        """The key of the plan in force while a graph is traced, or ""."""
        key = innermost_traced_key() if torch.compiler.is_dynamo_compiling() else None
        return self.plan_key if key is None else key

    def __next__(self) -> str:
        scope = current_scope.get()
        plan, original = self._plan(scope, advance=False)
        if plan is None and original is None and (autograd.is_inside_function() or autograd.checkpoint_region()):
            self.log.forward.add(How(None, None, -1, True), scope)  # no operator of ours will run, to log it
        return "" if plan is None else plan.key

    plan_key = property(next)
    """The key of the plan in force, or "". `torch.compile` does not trace into a built-in getter. It guards on the
    result instead, and so picks the right graph for each call, a checkpoint's recompute included."""

    def scales_for_backward(self, plan: Plan, device: torch.device) -> DelayedState:
        return self._delayed_for(plan, device, self.delayed and self.delayed.group)
