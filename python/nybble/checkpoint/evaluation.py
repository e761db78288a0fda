"""How well, and how fast, a language model predicts text."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch

from nybble.errors import ShapeError

Tensor = torch.Tensor

_ROWS = 64  # of logits that are float32 at a time


@dataclasses.dataclass
class Scores:
    """Means over the predicted tokens. The last three are None without an original.

    Attributes:
        kl_divergence: KL(original || model), in nats.
        top1_agreement: The share of tokens at which both give the same token the most probability.
    """

    tokens: int
    perplexity: float
    prompt_tokens_per_second: float
    original_perplexity: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None


@torch.inference_mode()
def logits_of(model: Any, window: Tensor) -> Tensor:
    """For each token of the window but the first."""
    return model(window[None, :-1].to(model.device), use_cache=False).logits[0]  # type: ignore[no-any-return]


def _sums(logits: Tensor, original: Tensor | None, targets: Tensor) -> Tensor:
    """Of the loss and, with an original, of its loss, the divergence and the agreement."""
    own = logits.float().log_softmax(-1)
    sums = [-own.gather(1, targets[:, None]).sum()]
    if original is not None:
        exact = original.float().log_softmax(-1)
        divergence = ((exact - own) * exact.exp()).masked_fill_(exact.isneginf(), 0).sum()
        sums += [-exact.gather(1, targets[:, None]).sum(), divergence, (own.argmax(1) == exact.argmax(1)).sum()]
    return torch.stack(sums).double().cpu()


def score(
    model: Any,
    windows: Tensor,
    original: Callable[[int], Tensor] | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Scores:
    """Each row of `windows` is predicted on its own.

    Args:
        original: Gives `logits_of` the original model for the window of that index.
    """
    logits_of(model, windows[0, :8])  # the first call pays for start-up
    total, seconds = torch.zeros((), dtype=torch.float64, device="cpu"), 0.0
    for index, window in enumerate(windows):
        began = time.perf_counter()
        logits = logits_of(model, window)
        logits[0, 0].item()  # waits for a GPU
        seconds += time.perf_counter() - began
        exact = None if original is None else original(index)
        if exact is not None and exact.shape != logits.shape:
            raise ShapeError(f"the original has a vocabulary of {exact.shape[1]}, expected {logits.shape[1]}")
        targets = window[1:].to(logits.device)
        for start in range(0, len(logits), _ROWS):
            rows = slice(start, start + _ROWS)
            total = total + _sums(logits[rows], None if exact is None else exact[rows], targets[rows])
        progress(index + 1, len(windows))
    tokens = windows[:, 1:].numel()
    means = total / tokens
    compared = () if original is None else (means[1].exp().item(), means[2].item(), means[3].item())
    return Scores(tokens, means[0].exp().item(), tokens / seconds, *compared)


class _Clock:
    """A streamer for `generate`, which hands it the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generation_speed(model: Any, prompt: Tensor, tokens: int) -> float:
    """Tokens a second in greedy decoding of one sequence. The first token, which reads the prompt, is not counted."""
    clock, ids = _Clock(), prompt[None].to(model.device)
    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), tokens + 1)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        streamer=clock,
        **lengths,
    )
    return (len(clock.times) - 2) / (clock.times[-1] - clock.times[1])
