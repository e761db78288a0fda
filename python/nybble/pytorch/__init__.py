"""Layers for PyTorch, with Transformer Engine's names: `import nybble.pytorch as te`."""

from nybble.pytorch._exports_attention import *  # noqa: F403
from nybble.pytorch._exports_compat import *  # noqa: F403
from nybble.pytorch._exports_export import *  # noqa: F403
from nybble.pytorch._exports_fused import *  # noqa: F403
from nybble.pytorch._exports_linear import *  # noqa: F403
from nybble.pytorch._exports_loader import *  # noqa: F403
from nybble.pytorch._exports_moe import *  # noqa: F403
from nybble.pytorch._exports_parallel import *  # noqa: F403
from nybble.pytorch.contexts import (
    autocast,
    fp8_autocast,
    get_default_recipe,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp4_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from nybble.pytorch.conversion import convert, unquantized
from nybble.pytorch.linear import Linear
from nybble.pytorch.module import create_scales, plain_state_dict

__all__ = [
    "Linear",
    "autocast",
    "convert",
    "create_scales",
    "fp8_autocast",
    "get_default_recipe",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp4_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "plain_state_dict",
    "unquantized",
]
