"""Where the sequences of a padded or packed batch lie.

Spans are int32 [2, sequences]: each sequence's first token, counted through the batch row by row, and its length.
Nothing here reads a tensor's values, so it can be compiled and never waits for a GPU.
"""

from __future__ import annotations

import torch

from nybble.errors import ArgumentTypeError, ShapeError
from nybble.pytorch.attention._common import check_device

Tensor = torch.Tensor


def check_indices(name: str, indices: Tensor, device: torch.device, count: int | None = None) -> Tensor:
    check_device(name, indices, device)
    if indices.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"{name} is {indices.dtype}, expected torch.int32 or torch.int64")
    if indices.ndim != 1 or (indices.shape[0] == 0 if count is None else indices.shape[0] != count):
        expected = "sequences + 1" if count is None else count
        raise ShapeError(f"{name} has shape {list(indices.shape)}, expected [{expected}]")
    return indices.int()


def row_spans(lengths: Tensor, row_tokens: int) -> Tensor:
    """One sequence at the start of each row."""
    rows = torch.arange(lengths.shape[0], dtype=torch.int32, device=lengths.device)
    return torch.stack([rows * row_tokens, lengths])


def packed_spans(name: str, totals: Tensor, starts: Tensor | None, device: torch.device) -> Tensor:
    """From running totals of the lengths and, if there are gaps between sequences, their `starts`."""
    totals = check_indices(name, totals, device)
    starts = totals if starts is None else check_indices(name + "_padded", starts, device, totals.shape[0])
    return torch.stack([starts[:-1], totals.diff()])


def token_positions(spans: Tensor, tokens: int, first_positions: Tensor | None = None) -> Tensor:
    """Each token's index in its sequence, plus that sequence's entry of `first_positions`; -1 if it is in none."""
    token = torch.arange(tokens, dtype=torch.int32, device=spans.device)
    if spans.shape[1] == 0:
        return torch.full_like(token, -1)
    starts, lengths = spans
    sequence = (torch.searchsorted(starts, token, right=True) - 1).clamp(min=0)
    index = token - starts[sequence]
    position = index if first_positions is None else index + first_positions[sequence]
    return torch.where((index >= 0) & (index < lengths[sequence]), position, -1)
