"""One attention call, as every kernel takes it."""

from __future__ import annotations

from typing import NamedTuple

import torch

Tensor = torch.Tensor

UNBOUNDED = -1


class Problem(NamedTuple):
    """Query i of a sequence sees its keys from `i + d - left` to `i + d + right`.

    d is 0, or with `bottom_right` the sequence's keys less its queries. A query that sees no key gives zeros.
    """

    query: Tensor  # [rows, tokens, heads, channels], with contiguous channels
    key: Tensor  # [rows, tokens, groups, channels]
    value: Tensor
    bias: Tensor | None = None  # added to the scaled scores; broadcasts to [sequences, heads, queries, keys]
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, with no value
    slopes: Tensor | None = None  # ALiBi's, [sequences or 1, heads]
    query_spans: Tensor | None = None  # None if each row is one whole sequence
    key_spans: Tensor | None = None  # None if they are those of the queries
    dropout_state: Tensor | None = None  # int64 [2]
    left: int = UNBOUNDED
    right: int = UNBOUNDED
    bottom_right: bool = False
    scale: float = 1.0
    dropout: float = 0.0
    longest: int = 0  # no sequence has more queries or keys; 0 if that is not known
    is_cached: bool = False  # the keys are a KV cache: their spans are in any order, and they have no gradient
    needs_max_logit: bool = False

    @property
    def sum_dtype(self) -> torch.dtype:
        return torch.promote_types(self.query.dtype, torch.float32)


TENSOR_FIELDS = Problem._fields.index("left")

SCHEMA = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? sinks, Tensor? slopes, Tensor? query_spans, "
    "Tensor? key_spans, Tensor? dropout_state, SymInt left, SymInt right, bool bottom_right, float scale, "
    "float dropout, SymInt longest, bool is_cached, bool needs_max_logit"
)


class Result(NamedTuple):
    out: Tensor  # contiguous, with the shape of the queries
    log_sums: Tensor  # [heads, rows, tokens]: the logarithm of each softmax's denominator
    max_logit: Tensor  # [heads], or -inf unless it is needed
    dropout_state: Tensor  # from which the backward pass draws the same mask

    @staticmethod
    def blank(problem: Problem) -> Result:
        query = problem.query
        rows, tokens, heads, _ = query.shape
        state = problem.dropout_state
        return Result(
            query.new_zeros(query.shape),
            query.new_zeros(heads, rows, tokens, dtype=problem.sum_dtype),
            query.new_full((heads,), -torch.inf, dtype=problem.sum_dtype),
            query.new_zeros(2, dtype=torch.int64) if state is None else state.clone(),
        )
