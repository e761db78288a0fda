"""All that a quantizing layer remembers, and its two passes. Eager and compiled calls both end here."""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble._arguments import draw_seed
from nybble._plan import Plan
from nybble.pytorch import _autograd_state as autograd
from nybble.pytorch.delayed import DelayedState, unit_scale, update_after_backward
from nybble.pytorch.replay import CallLog
from nybble.pytorch.scope import current_scope
from nybble.pytorch.weight_cache import WeightCache

Tensor = torch.Tensor
DTYPE_NAMES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_states: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Call(NamedTuple):
    """How one forward call runs. The tensors are those of delayed scaling, and no history means no recording."""

    plan: Plan
    scale: Tensor | None = None
    history: Tensor | None = None
    is_recompute: bool = False


GradientLayout = tuple[int, str, str, str | None, bool]


def gradient_layout(x: Tensor, weight: Tensor, bias: Tensor | None) -> GradientLayout:
    """The input's width, the types of the three gradients, and whether the weight is stored column by column."""
    bias_dtype = DTYPE_NAMES[bias.dtype] if bias is not None and bias.requires_grad else None
    row_stride, column_stride = weight.stride()
    return x.shape[-1], DTYPE_NAMES[x.dtype], DTYPE_NAMES[weight.dtype], bias_dtype, bool(row_stride < column_stride)


class LayerState:
    def __init__(self, delayed: DelayedState | None = None) -> None:
        self.delayed = delayed
        self.log = CallLog()
        self.weight_cache = WeightCache()
        number = next(_numbers)
        _states[number] = self
        with torch.inference_mode(False):
            # A compiled graph takes this as an input, so that one graph serves every layer of a shape.
            self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor) -> LayerState:
        return _states[int(handle)]

    def __reduce__(self) -> tuple[type[LayerState], tuple[DelayedState | None]]:
        return LayerState, (self.delayed,)

    def begin(
        self, device: torch.device | None, grad_enabled: bool, training: bool, traced_plan: Plan | None = None
    ) -> Call | None:
        """Decides how a forward call runs: None means unquantized. Without a `device`, it has no scales."""
        scope = current_scope.get()
        plan = traced_plan or (None if scope is None else scope.plan)
        backward_pass = autograd.backward_pass_id()
        if backward_pass != -1 and (entry := self.log.original()) is not None:
            if traced_plan is None and (scope is None or scope.backward_pass != backward_pass):
                plan = entry.plan_to_repeat()
            self.log.add_recompute(plan, entry)
            return None if plan is None else self._recompute(plan, entry.scale, device)

        inside_function = autograd.is_inside_function()
        call = None if plan is None else Call(plan)
        if plan is not None and plan.history_length and device is not None:
            # A reentrant checkpoint trains with gradients off.
            hidden = inside_function and training and (scope is None or scope.outermost.grad_enabled)
            call = self._delayed_call(plan, device, recording=grad_enabled or hidden)
        if inside_function or autograd.has_saved_tensor_hooks():
            scale, version = (None, -1) if self.delayed is None else (self.delayed.scale, self.delayed.version)
            self.log.add(scope, plan, scale, version)
        return call

    def _recompute(self, plan: Plan, scale: Tensor | None, device: torch.device | None) -> Call:
        if not plan.history_length or device is None:
            return Call(plan, is_recompute=True)
        if self.delayed is not None and self.delayed.plan is not None:
            update_after_backward(self.delayed)  # of the outer pass, as a reentrant checkpoint runs its own
        return Call(plan, unit_scale(device) if scale is None else scale.to(device), is_recompute=True)

    def _delayed_call(self, plan: Plan, device: torch.device, recording: bool) -> Call:
        if not recording:
            if self.delayed is None:
                return Call(plan, unit_scale(device))
            self.delayed.move_to(device)
            return Call(plan, self.delayed.scale)
        scope = current_scope.get()
        delayed = self._delayed_for(plan, device, None if scope is None else scope.group)
        if scope is not None:
            scope.outermost.recorded[delayed] = None
        return Call(plan, delayed.scale, delayed.amax_history)

    def _delayed_for(self, plan: Plan, device: torch.device, group: Any) -> DelayedState:
        delayed = self.delayed = self.delayed or DelayedState.fresh(plan.history_length, device)
        delayed.move_to(device)
        if delayed.plan is not plan or delayed.group is not group:
            delayed.adopt(plan, group)
        return delayed

    def __next__(self) -> str:
        call = self.begin(None, grad_enabled=False, training=False)
        return "" if call is None else call.plan.key

    plan_key = property(next)
    """The key of the plan in force, or "". `torch.compile` does not trace into a built-in getter. It guards on the
    result instead, and so picks the right graph for each call, a checkpoint's recompute included."""

    def forward(
        self,
        call: Call,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out_dtype: str | None,
        needs_input_grad: bool,
        needs_weight_grad: bool,
        is_first_microbatch: bool | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The output, and the buffers of the quantized input and weight that the backward pass needs."""
        plan, scale, history, _ = call
        seed = draw_seed(x) if plan.stochastic_forward else 0
        cached = None
        if is_first_microbatch is not None:
            cached = self.weight_cache.get(plan, weight, is_first_microbatch, seed, scale, history)
        return _core.linear_forward(
            plan.native, x, weight, bias, out_dtype, needs_input_grad, needs_weight_grad, seed, scale, history, cached
        )

    def backward(
        self,
        plan: Plan,
        is_recompute: bool,
        grad: Tensor,
        saved_input: Tensor | None,
        saved_weight: Tensor | None,
        layout: GradientLayout,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The gradients of the input, the weight and the bias."""
        seed = draw_seed(grad) if plan.stochastic_backward else 0
        if not plan.history_length:
            return _core.linear_backward(plan.native, grad, saved_input, saved_weight, *layout, seed, None, None)
        delayed = self._delayed_for(plan, grad.device, self.delayed and self.delayed.group)
        gradients = _core.linear_backward(
            plan.native, grad, saved_input, saved_weight, *layout, seed, delayed.scale, delayed.amax_history
        )
        if not is_recompute:
            update_after_backward(delayed)
        return gradients
