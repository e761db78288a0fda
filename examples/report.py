"""What the demo measures, and how it shows it. The first result is the baseline."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from rich import box
from rich.table import Table
from torch import Tensor, nn

# Cool for 8 bits, warm for 4.
COLORS = {
    "fp8_delayed": "darkgray",
    "fp8": "royalblue",
    "fp8_row": "deepskyblue",
    "fp8_block": "seagreen",
    "mxfp8": "mediumpurple",
    "mxfp4": "crimson",
    "nvfp4": "darkorange",
}


@dataclasses.dataclass
class Result:
    name: str
    training_losses: list[float]
    held_out_loss: float
    tokens_per_second: float
    linear_bytes: int
    total_bytes: int


def activation_bytes(model: nn.Module, forward: Callable[[Tensor], Tensor], batch: Tensor) -> tuple[int, int]:
    """The bytes that a batch adds to what is saved for backward: by the blocks' linear layers, and by the model.

    It is the difference between two batches and one, so that weights and their copies cancel.
    """
    saved: list[Tensor] = []
    starts: list[int] = []
    ends: list[int] = []

    def size(tensors: list[Tensor]) -> int:
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    def measure(windows: Tensor) -> tuple[int, int]:
        for record in (saved, starts, ends):
            record.clear()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach()), lambda _: None):
            forward(windows)
        return size([t for start, end in zip(starts, ends, strict=True) for t in saved[start:end]]), size(saved)

    layers = [module for module in model.blocks.modules() if isinstance(module, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda *_: starts.append(len(saved))) for layer in layers]
    hooks += [layer.register_forward_hook(lambda *_: ends.append(len(saved))) for layer in layers]
    one, two = measure(batch), measure(batch.repeat(2, 1))
    for hook in hooks:
        hook.remove()
    return two[0] - one[0], two[1] - one[1]


def table(results: list[Result]) -> Table:
    base = results[0]
    table = Table(
        "recipe",
        box=box.SIMPLE_HEAD,
        caption="Loss is in nats a byte, with the recipe on. Speed is that of the median step. "
        "Activations are what one batch saves for backward, without weights or their copies.",
        caption_justify="left",
    )
    for heading in ("held-out loss", "tokens a second", "activations,\nlinear (MB)", "activations,\nall (MB)"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            result.name,
            f"{result.held_out_loss:.4f} {result.held_out_loss / base.held_out_loss - 1:+7.2%}",
            f"{result.tokens_per_second:,.0f} {result.tokens_per_second / base.tokens_per_second:.2f}x",
            f"{result.linear_bytes / 1e6:.1f} {result.linear_bytes / base.linear_bytes:.2f}x",
            f"{result.total_bytes / 1e6:.1f} {result.total_bytes / base.total_bytes:.2f}x",
        )
    return table


def smoothed(values: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and the mean of the `window` values that end at each."""
    return np.arange(window, len(values) + 1), np.convolve(values, np.ones(window) / window, "valid")


def save_plot(results: list[Result], path: Path) -> None:
    base = results[0]
    short, long = (max(1, len(base.training_losses) // parts) for parts in (20, 8))
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for result in results:
        curve = np.array(result.training_losses)
        label = f"{result.name:<12}{result.held_out_loss:.3f} {result.held_out_loss / base.held_out_loss - 1:+6.1%}"
        style = {"color": "black", "ls": "--", "zorder": 3} if result is base else {"color": COLORS.get(result.name)}
        losses.plot(*smoothed(curve, short), linewidth=1.3, label=label, **style)
        gaps.plot(*smoothed(100 * (curve / base.training_losses - 1), long), linewidth=1.3, **style)
    losses.set(title=f"Training loss (mean of {short} steps)", ylabel="nats a byte")
    gaps.set(title=f"Gap to {base.name} on the same batches (mean of {long} steps)", ylabel="%")
    losses.legend(title="Final held-out loss", prop={"family": "monospace"}, edgecolor="white", framealpha=1)
    for axes in (losses, gaps):
        axes.set(xlabel="step", xlim=(0, len(base.training_losses)))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)
