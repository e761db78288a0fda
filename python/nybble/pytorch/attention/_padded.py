"""Attention under padding masks, which may hide any of a row's tokens."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.attention._attend import attend
from nybble.pytorch.attention._masks import Mask, check_boolean
from nybble.pytorch.attention._problem import UNBOUNDED, Problem
from nybble.pytorch.attention._spans import row_spans

Tensor = torch.Tensor

_FEW_SCORES = 40_000
"""Up to so many in a sequence, skipping its padding saves a CPU less than a call for each sequence costs."""


def _hidden_tokens(mask: Tensor, x: Tensor) -> Tensor:
    rows, tokens = x.shape[:2]
    check_boolean(mask, x.device)
    if mask.shape != (rows, 1, 1, tokens):
        raise ShapeError(f"attention_mask has shape {list(mask.shape)}, expected [{rows}, 1, 1, {tokens}]")
    return mask[:, 0, 0]


def _hidden_of(mask: Mask, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """The hidden queries and keys, [rows, tokens]. They are one object if one mask serves both."""
    if isinstance(mask, tuple | list) and len(mask) == 2:
        return _hidden_tokens(mask[0], query), _hidden_tokens(mask[1], key)
    if not isinstance(mask, Tensor):
        raise ArgumentError(
            f"attention_mask is {'None' if mask is None else 'a ' + type(mask).__name__}, but a padding type needs a "
            "mask, a (query, key) pair of masks, or cu_seqlens_q"
        )
    if query.shape[1] != key.shape[1]:
        raise ShapeError(
            f"attention_mask is one mask for {query.shape[1]} queries and {key.shape[1]} keys, expected two"
        )
    hidden = _hidden_tokens(mask, query)
    return hidden, hidden


class _Padding:
    """Moves the real tokens of each row to its front."""

    def __init__(self, hidden: Tensor) -> None:
        tokens = hidden.shape[1]
        self.spans = row_spans(tokens - hidden.sum(1, dtype=torch.int32), tokens)
        self.order = hidden.to(torch.uint8).argsort(dim=1, stable=True)
        self.sources = (self.order + self.spans[0, :, None]).flatten()

    def to_front(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.sources).view(x.shape)

    def to_back(self, x: Tensor) -> Tensor:
        tokens = torch.arange(self.sources.shape[0], device=x.device)
        return x.flatten(0, 1).index_select(0, tokens.scatter(0, self.sources, tokens)).view(x.shape)

    def bias_to_front(self, bias: Tensor, dim: int) -> Tensor:
        if bias.shape[dim] == 1:
            return bias
        bias = bias.expand(self.order.shape[0], -1, -1, -1)
        return bias.gather(dim, self.order[:, None, :, None].transpose(2, dim).expand_as(bias))


def _attend_moved(problem: Problem, hidden_queries: Tensor, hidden_keys: Tensor) -> tuple[Tensor, Tensor | None]:
    queries = _Padding(hidden_queries)
    keys = queries if hidden_keys is hidden_queries else _Padding(hidden_keys)
    out, max_logit = attend(
        problem._replace(
            query=queries.to_front(problem.query),
            key=keys.to_front(problem.key),
            value=keys.to_front(problem.value),
            bias=None if problem.bias is None else keys.bias_to_front(queries.bias_to_front(problem.bias, 2), 3),
            query_spans=queries.spans,
            key_spans=None if keys is queries else keys.spans,
        )
    )
    return queries.to_back(out), max_logit


def _is_short_and_plain(problem: Problem, has_one_mask: bool) -> bool:
    """Whether no score depends on how many tokens before it are real."""
    query = problem.query
    if not query.is_cpu or problem.dropout or problem.needs_max_logit or problem.left != UNBOUNDED:
        return False
    if problem.bias is not None or problem.sinks is not None or problem.slopes is not None:
        return False
    scores = query.shape[1] * query.shape[2] * problem.key.shape[1]
    is_plain = problem.right == UNBOUNDED or (problem.right == 0 and has_one_mask)
    return is_plain and query.shape[0] > 0 and 0 < scores <= _FEW_SCORES


def _attend_in_place(problem: Problem, hidden_queries: Tensor, hidden_keys: Tensor) -> Tensor:
    def zeroed(x: Tensor, hidden: Tensor) -> Tensor:  # or a NaN in the padding would pass the mask
        return x.where(~hidden[:, :, None, None], 0)

    operands = map(zeroed, problem[:3], (hidden_queries, hidden_keys, hidden_keys))
    query, key, value = (x.transpose(1, 2) for x in operands)
    seen = ~hidden_keys[:, None, None]
    if problem.right == 0:
        seen = seen.expand(-1, -1, query.shape[2], -1).tril()
    out = F.scaled_dot_product_attention(query, key, value, seen, scale=problem.scale, enable_gqa=True)
    return zeroed(out.transpose(1, 2), hidden_queries)


def attend_padded(problem: Problem, mask: Mask) -> tuple[Tensor, Tensor | None]:
    queries, keys = _hidden_of(mask, problem.query, problem.key)
    if _is_short_and_plain(problem, keys is queries):
        return _attend_in_place(problem, queries, keys), None
    return _attend_moved(problem, queries, keys)
