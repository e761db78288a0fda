"""PyTorch's global random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


def global_generator(device: torch.device) -> torch.Generator:
    if device.type != "cuda":
        return torch.default_generator
    torch.cuda.init()
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


@contextlib.contextmanager
def borrowed_generator(device: torch.device) -> Iterator[torch.Generator]:
    """The global generator of `device`, which gets its state back afterwards."""
    generator = global_generator(device)
    outside = generator.get_state()
    try:
        yield generator
    finally:
        generator.set_state(outside)
