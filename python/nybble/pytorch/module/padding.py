"""Pads each expert's rows to a multiple. nybble's own layers take any counts, and need neither of these."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from nybble._arguments import check_size, check_type
from nybble._plan import plan_for
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.functional import routes
from nybble.pytorch.runtime.scope import current_scope
from nybble.pytorch.runtime.tracing import innermost_traced_key, run_while_tracing
from nybble.pytorch.support.operators import check_values, is_integer

Tensor = torch.Tensor


@run_while_tracing
def _default_alignment(traced_key: str | None) -> int:
    scope = current_scope.get()
    plan = (scope and scope.plan) if traced_key is None else (plan_for(traced_key) if traced_key else None)
    scale_format = plan.schemes["input"][0].scale_format if plan else "float32"
    return {"float32": 16, "e8m0": 32}.get(scale_format, 128)


class _Padding(torch.nn.Module):
    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        owner = type(self).__name__
        self.num_gemms = check_size(owner, "num_gemms", num_gemms, 1)
        self.align_size = None if align_size is None else check_size(owner, "align_size", align_size, 1)

    def _counts(self, m_splits: Sequence[int] | Tensor) -> tuple[list[int], list[int]]:
        """Each expert's rows, without and with padding."""
        check_type("m_splits", m_splits, (list, tuple, Tensor))
        counts = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        if len(counts) != self.num_gemms or not all(is_integer(count) and count >= 0 for count in counts):
            raise ArgumentError(
                f"{type(self).__name__}: m_splits is {counts}, expected {self.num_gemms} counts of rows"
            )
        if self.align_size is None:
            self.align_size = _default_alignment(
                innermost_traced_key() if torch.compiler.is_dynamo_compiling() else None
            )
        return counts, [count + -count % self.align_size for count in counts]

    def _rows_of(self, inp: Tensor, expected: int) -> Tensor:
        check_values(type(self).__name__, "inp", inp)
        if inp.ndim < 2 or inp.shape[:-1].numel() != expected:
            raise ShapeError(f"{type(self).__name__}: inp has shape {list(inp.shape)}, expected {expected} rows")
        return inp.flatten(0, -2)

    def extra_repr(self) -> str:
        return f"num_gemms={self.num_gemms}, align_size={self.align_size}"


def _padding_routes(counts: list[int], padded: list[int], device: torch.device) -> Tensor:
    shifts = [0, *itertools.accumulate([long - short for short, long in zip(counts[:-1], padded[:-1], strict=True)])]
    sizes_and_shifts = torch.tensor([counts, shifts], device=device)
    return routes.route_chunks(sizes_and_shifts[0], sizes_and_shifts[1], sum(counts))


class Fp8Padding(_Padding):
    """Adds zeros after the rows of each of `num_gemms` experts.

    Args:
        align_size: Each count becomes a multiple of it. By default the recipe of the first call decides: 32 for MX
            formats, 128 for NVFP4, and else 16.
    """

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """The padded rows and their counts, from `m_splits` rows an expert."""
        counts, padded = self._counts(m_splits)
        rows = self._rows_of(inp, sum(counts))
        if sum(padded) == sum(counts):
            return rows, padded
        return routes.spread(rows, _padding_routes(counts, padded, inp.device), sum(padded)), padded


class Fp8Unpadding(_Padding):
    """Undoes an `Fp8Padding` that has the same arguments."""

    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """`m_splits` are the counts without padding."""
        counts, padded = self._counts(m_splits)
        rows = self._rows_of(inp, sum(padded))
        return rows if sum(padded) == sum(counts) else routes.combine(rows, _padding_routes(counts, padded, inp.device))
