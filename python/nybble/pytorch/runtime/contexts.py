"""`te.autocast`, and the questions that scripts ask before they use it."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from nybble._arguments import check_flags, check_type
from nybble._plan import plan_for
from nybble.errors import ArgumentTypeError
from nybble.pytorch.runtime.delayed import update_scales
from nybble.pytorch.runtime.scope import Scope, current_scope
from nybble.pytorch.runtime.tracing import enter_traced, exit_traced, only_inlined
from nybble.recipe import DelayedScaling, Float8CurrentScaling, Recipe
from nybble.recipe.recipes import checked_recipe

_DEFAULT_RECIPE = Float8CurrentScaling()
_CALIBRATED_RECIPE = DelayedScaling()


class autocast(contextlib.ContextDecorator):  # noqa: N801
    """Runs nybble's layers in low precision. Wrap the forward pass only: backward follows its recipe.

    It holds for this thread. Contexts nest and the innermost wins, so `enabled=False` exempts a layer. Under delayed
    scaling, the scales of inputs and weights update when the outermost context exits, and those of gradients when the
    backward pass ends.

    Args:
        calibrating: Under delayed scaling, layers record the amaxes of their inputs and weights even without gradients,
            and with `enabled=False` they do so while computing unquantized. Other recipes have nothing to record.
        recipe: By default `Float8CurrentScaling()` on every device, but `DelayedScaling()` to calibrate when disabled.
        amax_reduction_group: The ranks that share amaxes under delayed scaling. By default, all. All must enter
            this context, and may run different layers in it.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        if isinstance(enabled, Recipe):
            raise ArgumentTypeError(f"enabled is a {type(enabled).__name__}, expected bool: pass it as recipe=")
        check_flags(enabled=enabled, calibrating=calibrating)
        if amax_reduction_group is not None:
            check_type("amax_reduction_group", amax_reduction_group, torch.distributed.ProcessGroup)
        recipe = (_DEFAULT_RECIPE if enabled else _CALIBRATED_RECIPE) if recipe is None else checked_recipe(recipe)
        calibrates = calibrating and recipe.delayed()
        self.recipe = recipe if enabled or calibrates else None
        self.calibration = {"calibrating": True, "quantizes": bool(enabled)} if calibrates else None
        self.group = amax_reduction_group

    @only_inlined
    def __enter__(self) -> None:
        recipe = self.recipe
        if torch.compiler.is_dynamo_compiling():
            enter_traced("" if recipe is None else recipe.key(**self.calibration or {}))
        elif self.calibration and recipe is not None:
            current_scope.set(Scope(plan_for(recipe.key(**self.calibration)), self.group, recipe))
        else:
            current_scope.set(Scope(None if recipe is None else recipe.plan(), self.group, recipe))

    @only_inlined
    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            exit_traced()
            return
        scope = current_scope.get()
        assert scope is not None
        current_scope.set(scope.parent)
        scope.close()
        if scope.recorded or scope.reductions:
            recorded, scope.recorded = scope.recorded, {}
            if exception[0] is None:  # other ranks may not have failed, so this is no time for a collective
                update_scales(recorded, after_backward=False, scope=scope)


def fp8_autocast(
    enabled: bool = True, calibrating: bool = False, fp8_recipe: Recipe | None = None, fp8_group: Any = None
) -> autocast:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def get_default_recipe() -> Recipe:
    """The recipe of `recipe=None`. It has no state, and no unscaled first step."""
    return Float8CurrentScaling()


def _is_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """True, since every recipe runs on every device that nybble supports. With `return_reason`, `(True, "")`."""
    return (True, "") if return_reason else True


is_bf16_available = is_fp8_available = is_fp8_block_scaling_available = _is_available
is_mxfp8_available = is_mxfp4_available = is_nvfp4_available = _is_available
