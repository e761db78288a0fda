"""NVIDIA GPUs. Operations run on the device of their tensors; this module only says what they will find there."""

from __future__ import annotations

import importlib.util
import os
from typing import NamedTuple

from nybble import _core
from nybble._arguments import check_type
from nybble.recipe import Recipe


class Library(NamedTuple):
    """One of NVIDIA's libraries. If it is unusable, `version` is empty and `detail` says what to install."""

    name: str
    version: str
    detail: str  # its path, if it is usable


class Gpu(NamedTuple):
    """A device that the driver lists. `capability` is 90 for sm_90."""

    name: str
    capability: int


def wheel_folders() -> list[str]:
    """Where NVIDIA's Python packages, which PyTorch depends on, keep NVRTC and cuBLASLt."""
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations or [] if package else []
    return [os.path.join(root, part, "lib") for root in roots for part in ("cu13", "cuda_nvrtc", "cublas", "nvjitlink")]


def libraries() -> list[Library]:
    """Tries to open the driver, NVRTC and cuBLASLt."""
    return [Library(*found) for found in _core.cuda_libraries()]


def gpus() -> list[Gpu]:
    """Empty if there is no driver."""
    return [Gpu(*found) for found in _core.gpus()]


def routes(recipe: Recipe, capability: int) -> tuple[str, ...]:
    """The routes of a layer's output, input gradient and weight gradient on a chip, which need not be present."""
    check_type("recipe", recipe, Recipe)
    check_type("capability", capability, int)
    x, w, dy = recipe.schemes().values()
    pairs = (x[0], w[0]), (dy[0], w[1]), (dy[1], x[1])
    return tuple(_core.cuda_route(a.native, b.native, capability, recipe.narrow_cores) for a, b in pairs)


def inexact_elements(device: object = "cuda") -> int:
    """How many elements `narrow_cores="regroup"` has changed on a GPU so far. Waits for the current stream.

    That option runs MXFP4 on FP8 tensor cores, with one scale a line. It is exact unless the scales of a line's
    nonzero blocks differ by more than 2^14.
    """
    import torch

    return _core.inexact_elements(torch.empty(0, device=device))  # type: ignore[call-overload]


_core.set_cuda_library_folders(wheel_folders())
