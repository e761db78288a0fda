"""The text to train on, as windows of bytes."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor

PAGE = 1024  # bytes
HOLD_OUT_EVERY = 10  # pages
MAX_HELD_OUT_WINDOWS = 1024


class TextError(Exception):
    """The text cannot be trained on. The message is one line."""


class Corpus(NamedTuple):
    """Both parts are uint8, [windows, context + 1]."""

    training: Tensor
    held_out: Tensor


def read_text(path: Path | None) -> str:
    """The file's text, or else Python's reference manual."""
    if path is None:
        # Topics quote each other, and a repeated paragraph would leak into the held-out part.
        return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise TextError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise TextError(f"{path} is not UTF-8 text: {error.reason} at byte {error.start}") from None


def load_corpus(path: Path | None, context: int) -> Corpus:
    """Holds out every tenth page, so that both parts span the whole text."""
    data = bytearray(read_text(path).encode())
    if len(data) < PAGE * HOLD_OUT_EVERY:
        raise TextError(f"{path} is too short: it has {len(data)} bytes, expected {PAGE * HOLD_OUT_EVERY} or more")
    pages = torch.frombuffer(data, dtype=torch.uint8).unfold(0, PAGE, PAGE)
    is_held_out = torch.arange(1, len(pages) + 1) % HOLD_OUT_EVERY == 0
    training = pages[~is_held_out].flatten().unfold(0, context + 1, 1)
    held_out = pages[is_held_out].flatten().unfold(0, context + 1, context)
    return Corpus(training, held_out[:: 1 + len(held_out) // MAX_HELD_OUT_WINDOWS])
