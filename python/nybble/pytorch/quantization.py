"""The contexts, and questions about the one in force. `fp8` is this module's older name."""

from __future__ import annotations

from typing import Any

import torch

from nybble._plan import plan_for
from nybble.pytorch.runtime.contexts import (
    autocast,
    fp8_autocast,
    get_default_recipe,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from nybble.pytorch.runtime.scope import current_scope
from nybble.pytorch.runtime.tracing import innermost_traced_key, run_while_tracing
from nybble.pytorch.stored.model_init import (
    fp8_model_init,
    preserves_initial_values,
    quantized_model_init,
    stores_quantized,
)
from nybble.recipe import DelayedScaling, Format, Recipe

__all__ = [
    "DelayedScaling",
    "FP8GlobalStateManager",
    "Format",
    "Recipe",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_fp8_recipe",
    "get_default_recipe",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]

dist_group_type = torch.distributed.ProcessGroup  # scripts import it for their annotations
get_default_fp8_recipe = get_default_recipe


def check_fp8_support() -> tuple[bool, str]:
    """`(True, "")`, since every recipe runs on every device that nybble supports."""
    return True, ""


check_mxfp8_support = check_nvfp4_support = check_fp8_block_scaling_support = check_fp8_support


class _InnermostScope:
    def __next__(self) -> bool:
        scope = current_scope.get()
        return scope is not None and scope.plan is not None and scope.plan.quantizes

    quantizes = property(next)  # a built-in getter, whose result `torch.compile` guards on


_innermost = _InnermostScope()


@run_while_tracing
def _quantizes(key: str) -> bool:
    return bool(key) and plan_for(key).quantizes


class FP8GlobalStateManager:
    """Answers for the innermost contexts of this thread. nybble has no global state behind it."""

    is_fp8_available = is_mxfp8_available = staticmethod(check_fp8_support)
    is_fp8_block_scaling_available = is_nvfp4_available = staticmethod(check_fp8_support)

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        """Whether layers compute in low precision here, under any recipe."""
        key = innermost_traced_key() if torch.compiler.is_dynamo_compiling() else None
        return bool(_innermost.quantizes) if key is None else _quantizes(key)

    @classmethod
    def is_fp8_calibration(cls) -> bool:
        """Whether layers record amaxes for `calibrating=True`."""
        scope = current_scope.get()
        return scope is not None and scope.plan is not None and scope.plan.calibrating

    @classmethod
    def get_fp8_recipe(cls) -> Recipe:
        """The recipe in force, or else the default one."""
        scope = current_scope.get()
        return get_default_recipe() if scope is None or scope.recipe is None else scope.recipe

    @classmethod
    def get_fp8_group(cls) -> Any:
        """The `amax_reduction_group` in force, or None."""
        scope = current_scope.get()
        return None if scope is None else scope.group

    @classmethod
    def with_fp8_parameters(cls) -> bool:
        """Whether an enabled `quantized_model_init` is in force."""
        return stores_quantized()

    @classmethod
    def with_high_precision_init_val(cls) -> bool:
        """Whether that context preserves the weights' first values."""
        return preserves_initial_values()

    @classmethod
    def reset(cls) -> None:
        """Does nothing: scales belong to their layers, and go with them."""
