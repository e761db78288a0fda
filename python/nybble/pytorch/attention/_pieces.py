"""Cuts a problem into rectangles of queries and keys, so that no mask or score matrix grows with both."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.attention._problem import UNBOUNDED, Problem

Tensor = torch.Tensor


class _Place(NamedTuple):
    row: int
    start: int
    length: int


class _Run(NamedTuple):
    """`size` sequences of one shape, in consecutive rows."""

    sequence: int
    size: int
    queries: _Place
    keys: _Place

    def is_followed_by(self, queries: _Place, keys: _Place) -> bool:
        pairs = (self.queries, queries), (self.keys, keys)
        return all(first == (next_one.row - self.size, *next_one[1:]) for first, next_one in pairs)


class Piece(NamedTuple):
    queries: tuple[slice, slice]  # rows and tokens
    keys: tuple[slice, slice]
    within: tuple[slice, slice, slice, slice]  # of [sequences, heads, queries, keys]
    diagonal: int  # the key, counted from the piece's first, that lines up with its first query

    @property
    def shape(self) -> tuple[int, int]:
        queries, keys = self.within[2:]
        return queries.stop - queries.start, keys.stop - keys.start

    def part_of(self, bias: Tensor) -> Tensor:
        return bias[tuple(slice(None) if size == 1 else s for size, s in zip(bias.shape, self.within, strict=False))]


def _places(name: str, spans: list[list[int]], x: Tensor, in_order: bool) -> list[_Place]:
    rows, tokens = x.shape[:2]
    places: list[_Place] = []
    end = 0
    for start, length in zip(*spans, strict=True):
        row, first = divmod(start, max(tokens, 1))
        fits = length == 0 or (length > 0 and 0 <= row < rows and first + length <= tokens)
        if not fits or (in_order and start < end):
            raise ArgumentError(
                f"{name}: sequence {len(places)} has {length} tokens from token {start} on, which overlaps another or "
                f"does not fit {rows} x {tokens} tokens"
            )
        places.append(_Place(row, first, length))
        end = start + length
    return places


def _runs(problem: Problem) -> list[_Run]:
    query, key = problem.query, problem.key
    if problem.query_spans is None:
        return [_Run(0, query.shape[0], _Place(0, 0, query.shape[1]), _Place(0, 0, key.shape[1]))]
    query_spans = problem.query_spans.tolist()
    key_spans = query_spans if problem.key_spans is None else problem.key_spans.tolist()
    all_queries = _places("the queries' lengths", query_spans, query, True)
    all_keys = _places("the keys' lengths", key_spans, key, not problem.is_cached)
    runs: list[_Run] = []
    for sequence, (queries, keys) in enumerate(zip(all_queries, all_keys, strict=True)):
        if runs and runs[-1].is_followed_by(queries, keys):
            runs[-1] = runs[-1]._replace(size=runs[-1].size + 1)
        else:
            runs.append(_Run(sequence, 1, queries, keys))
    return runs


def _check_covered(name: str, tensor: Tensor | None, needed: tuple[int, ...]) -> None:
    if tensor is not None and any(1 != size < least for size, least in zip(tensor.shape, needed, strict=False)):
        raise ShapeError(f"{name} has shape {list(tensor.shape)}, expected one that covers {list(needed)}")


def _piece(problem: Problem, run: _Run, sequences: range, queries: range) -> Piece:
    """Those queries of those sequences of the run, with the keys that any of them sees."""
    offset = run.keys.length - run.queries.length if problem.bottom_right else 0
    first = 0 if problem.left == UNBOUNDED else max(queries.start + offset - problem.left, 0)
    last = run.keys.length
    if problem.right != UNBOUNDED:
        last = min(queries.stop + offset + problem.right, last)
    keys = range(first, last)

    def moved(indices: range, distance: int) -> slice:
        return slice(indices.start + distance, indices.stop + distance)

    return Piece(
        (moved(sequences, run.queries.row), moved(queries, run.queries.start)),
        (moved(sequences, run.keys.row), moved(keys, run.keys.start)),
        (moved(sequences, run.sequence), slice(None), moved(queries, 0), moved(keys, 0)),
        queries.start + offset - first,
    )


def _seeing_queries(problem: Problem, run: _Run) -> range:
    queries, keys = run.queries.length, run.keys.length
    offset = keys - queries if problem.bottom_right else 0
    first = 0 if problem.right == UNBOUNDED else max(-offset - problem.right, 0)
    last = queries if problem.left == UNBOUNDED else min(keys - offset + problem.left, queries)
    return range(first, last if keys and run.size else first)


def hidden_corners(problem: Problem, piece: Piece) -> tuple[bool, bool]:
    """Whether the window hides any key on the piece's left, and any on its right."""
    queries, keys = piece.shape
    return (
        problem.left != UNBOUNDED and queries - 1 + piece.diagonal - problem.left > 0,
        problem.right != UNBOUNDED and piece.diagonal + problem.right < keys - 1,
    )


def needs_mask(problem: Problem, piece: Piece) -> bool:
    """False if the piece is unmasked or causal from its top left corner, which a fused kernel does on its own."""
    on_left, on_right = hidden_corners(problem, piece)
    has_terms = problem.bias is not None or problem.slopes is not None
    return has_terms or on_left or (on_right and piece.diagonal + problem.right != 0)


def _steps(problem: Problem, keys: int, holds_scores: bool) -> tuple[int | None, int]:
    """How many sequences (None for all) and queries go into a piece."""
    if UNBOUNDED not in (problem.left, problem.right):
        keys = min(keys, problem.left + problem.right + 1)
    # A piece wastes a triangle of its own height. PyTorch's CPU kernel takes larger tiles from 192 and 768 queries on.
    queries = 768 if keys >= 3072 else (192 if keys >= 128 else 64)
    if not holds_scores:
        return None, queries
    budget = 2**20 if problem.query.is_cpu else 2**26  # scores that stay in cache, or that fill a GPU
    rows = budget // (problem.query.shape[2] * keys)
    queries = min(max(rows, 64), queries) if problem.query.is_cpu else max(rows, 64)
    return max(rows // min(queries, problem.query.shape[1]), 1), queries


def pieces(problem: Problem, is_fused: bool) -> Iterator[Piece]:
    """Each query that sees a key is in exactly one piece. Reading the spans waits for the device."""
    holds_scores = not is_fused or problem.bias is not None or problem.slopes is not None
    for run in _runs(problem):
        seeing = _seeing_queries(problem, run)
        if not seeing:
            continue
        needed = (run.sequence + run.size, problem.query.shape[2], run.queries.length, run.keys.length)
        _check_covered("core_attention_bias", problem.bias, needed)
        _check_covered("alibi_slopes", problem.slopes, needed[:2])
        whole = _piece(problem, run, range(run.size), seeing)
        if is_fused and not needs_mask(problem, whole):
            yield whole
            continue
        sequences, queries = _steps(problem, run.keys.length, holds_scores)
        for sequence in range(0, run.size, sequences or run.size):
            chosen = range(run.size)[sequence : sequence + (sequences or run.size)]
            for query in range(0, len(seeing), queries):
                yield _piece(problem, run, chosen, seeing[query : query + queries])


def additive_mask(problem: Problem, piece: Piece) -> Tensor:
    """What is added to the piece's scaled scores, in two or four dimensions."""
    on_left, on_right = hidden_corners(problem, piece)
    mask = problem.query.new_full(piece.shape, -torch.inf if on_right else 0, dtype=problem.sum_dtype)
    if on_right:
        mask.triu_(piece.diagonal + problem.right + 1)
    if on_left:
        mask += torch.full_like(mask, -torch.inf).tril_(piece.diagonal - problem.left - 1)
    if problem.slopes is not None:
        queries, keys = (torch.arange(size, device=mask.device) for size in piece.shape)
        distances = (queries[:, None] + piece.diagonal - keys).abs_().to(mask.dtype)
        mask = torch.addcmul(mask, piece.part_of(problem.slopes)[..., None, None], distances, value=-1)
    return mask if problem.bias is None else mask + piece.part_of(problem.bias).to(mask.dtype)
