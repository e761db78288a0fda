"""The training loop that the GPT examples share."""

import statistics
import time
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

import nybble


def has_fast_bf16(device_type: str) -> bool:
    """On other CPUs, PyTorch's bfloat16 products are very slow."""
    return device_type != "cpu" or nybble.cpu.target() == "avx512_bf16"


def schedule(step: int, steps: int) -> float:
    """Warms up for a tenth of the run, holds, and decays to zero over the second half."""
    return min(10 * (step + 1) / steps, 1, 2 * (steps - step) / steps)


def run_steps(
    forward: Callable[[Tensor], Tensor], optimizer: torch.optim.Optimizer, batches: Iterable[Tensor], steps: int
) -> tuple[list[float], float]:
    """Each step's loss, and the median of the seconds that a step takes."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule(step, steps))
    losses, seconds = [], []
    for batch in batches:
        start = time.perf_counter()
        loss = forward(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())  # waits for the device
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds)
