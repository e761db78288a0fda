"""All that a quantizing layer remembers, and its two passes. Eager and compiled calls both end here."""

from __future__ import annotations

import itertools
import uuid
import weakref
from typing import Any, NamedTuple

import torch

from nybble import _core
from nybble._arguments import draw_seed
from nybble._plan import Plan
from nybble.errors import NybbleError
from nybble.pytorch import _autograd_state as autograd
from nybble.pytorch.delayed import DelayedState, unit_scale, update_after_backward
from nybble.pytorch.replay import CallLog, How
from nybble.pytorch.scope import Scope, current_scope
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
        self.order = next(_numbers)  # the same on every rank that builds its layers in the same order
        number = uuid.uuid4().int >> 65  # means nothing in another process
        _states[number] = self
        with torch.inference_mode(False):
            # A compiled graph takes this as an input, so that one graph serves every layer of a shape.
            self.handle = torch.tensor(number, device="cpu")

    @staticmethod
    def of(handle: Tensor, plan: Plan) -> LayerState:
        """An exported program can outlive its layers, which only delayed scaling needs."""
        state = _states.get(int(handle))
        if state is None and plan.history_length:
            raise NybbleError(
                "this program was exported under delayed scaling, whose scales were in the original model"
            )
        return state or LayerState()

    def create_scales(self, plan: Plan, device: torch.device) -> None:
        self._delayed_for(plan, device, self._group())

    def __reduce__(self) -> tuple[type[LayerState], tuple[DelayedState | None]]:
        return LayerState, (self.delayed,)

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
            call = self._delayed_call(plan, device, recording=grad_enabled or hidden)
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
        scale = (unit_scale(device) if how.scale is None else how.scale) if plan.history_length else None
        return Call(plan, scale, history, is_recompute=True)

    def _group(self) -> Any:
        scope = current_scope.get()
        return self.delayed and self.delayed.group if scope is None else scope.group

    def _delayed_call(self, plan: Plan, device: torch.device, recording: bool) -> Call:
        if not recording:
            if self.delayed is None:
                return Call(plan, unit_scale(device))
            self.delayed.move_to(device)
            return Call(plan, self.delayed.scale)
        scope = current_scope.get()
        delayed = self._delayed_for(plan, device, self._group())
        if scope is not None:
            scope.outermost.recorded[delayed] = None
        return Call(plan, delayed.scale, delayed.amax_history)

    def _delayed_for(self, plan: Plan, device: torch.device, group: Any) -> DelayedState:
        delayed = self.delayed = self.delayed or DelayedState.fresh(plan.history_length, device)
        delayed.move_to(device)
        if delayed.plan is not plan or delayed.group is not group:
            delayed.adopt(plan, group, self.order)
        return delayed

    def __next__(self) -> str:
        scope = current_scope.get()
        plan, original = self._plan(scope, advance=False)
        if plan is None and original is None and (autograd.is_inside_function() or autograd.checkpoint_region()):
            self.log.forward.add(How(None, None, -1, True), scope)  # no operator of ours will run, to log it
        return "" if plan is None else plan.key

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
        plan, scale, history, is_recompute = call
        seed = draw_seed(x) if plan.stochastic_forward else 0
        cached = None
        # A recompute must leave the cache as later micro-batches found it, so it quantizes a first one's weight anew.
        if is_first_microbatch is not None and not (is_recompute and is_first_microbatch):
            cached = self.weight_cache.get(plan, weight, is_first_microbatch, seed, scale, history)
        elif history is not None:
            self.weight_cache.recorded_amax |= is_recompute
        if x.is_cuda and bias is not None and out_dtype is not None:
            bias = bias.to(getattr(torch, out_dtype))  # as `torch.autocast` would, and so that cuBLASLt can add it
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
