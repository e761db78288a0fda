"""A `row_id_map`, and the two ways along it.

A map is int32 [tokens, slots, 2]: for each token its links `(row, slot)`, as in C++'s `nybble::Routes`. A slot is an
expert under a mask, and a position among the token's choices under an index.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from nybble import _core
from nybble.pytorch.support.operators import operator, refuse_second_derivative

Tensor = torch.Tensor


def _empty_map(routing_map: Tensor, *_: Any) -> Tensor:
    return routing_map.new_empty(*routing_map.shape, 2, dtype=torch.int32)


@operator(_empty_map)
def route_by_mask(mask: Tensor, rows: int, offsets: Tensor | None) -> Tensor:
    """`mask` is bool, and `offsets` int64."""
    if not mask.is_cpu:
        return route_by_mask_with_scans(mask, rows, offsets)
    links = _empty_map(mask)
    _core.route_by_mask(mask.contiguous(), mask.shape[1], offsets, rows, links)
    return links


def route_by_mask_with_scans(mask: Tensor, rows: int, offsets: Tensor | None) -> Tensor:
    """For a GPU, where counting needs the scans and sorts across blocks that PyTorch has."""
    dense = mask.t().flatten().cumsum(0).view(mask.shape[::-1]).t() + (-1 if offsets is None else offsets - 1)
    chosen, experts = mask.view(torch.uint8).sort(dim=1, descending=True, stable=True)
    row = dense.gather(1, experts)
    return (
        torch.stack([row.where(row < rows, -1), experts], dim=2)
        .where(chosen.view(torch.bool)[..., None], -1)
        .int()
        .contiguous()
    )


@operator(_empty_map)
def route_by_index(choices: Tensor, rows: int) -> Tensor:
    """`choices` is int64."""
    if not choices.is_cpu:
        return route_by_index_with_scans(choices, rows)
    links = _empty_map(choices)
    _core.route_by_index(choices.contiguous(), choices.shape[1], rows, links)
    return links


def route_by_index_with_scans(choices: Tensor, rows: int) -> Tensor:
    links, experts = _empty_map(choices), choices.flatten()
    order = experts.where(experts >= 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    row = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device)).view(choices.shape)
    links[..., 0] = row.where((row < rows) & (choices >= 0), -1)
    links[..., 1] = torch.arange(choices.shape[1], device=order.device)
    return links


def route_chunks(sizes: Tensor, shifts: Tensor, tokens: int) -> Tensor:
    """The map that moves consecutive runs of `sizes` tokens by `shifts` rows."""
    rows = torch.arange(tokens, device=sizes.device) + shifts.repeat_interleave(sizes, output_size=tokens)
    return F.pad(rows.int()[:, None, None], (0, 1))


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@operator(lambda tokens, links, rows, weights: tokens.new_empty(rows, tokens.shape[1]))
def _spread_rows(tokens: Tensor, links: Tensor, rows: int, weights: Tensor | None) -> Tensor:
    return _core.spread_rows(tokens, links.contiguous(), rows, _contiguous(weights), None)[0]  # type: ignore[no-any-return]


@operator(lambda tokens, links, weights, rows: (rows.new_empty(rows.shape), weights.new_empty(weights.shape)))
def _spread_rows_with_dots(tokens: Tensor, links: Tensor, weights: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    return _core.spread_rows(tokens, links.contiguous(), len(rows), weights.contiguous(), rows)


@operator(lambda rows, links, weights: rows.new_empty(links.shape[0], rows.shape[1]))
def _combine_rows(rows: Tensor, links: Tensor, weights: Tensor | None) -> Tensor:
    return _core.combine_rows(rows, links.contiguous(), _contiguous(weights))  # type: ignore[no-any-return]


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, links: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(links)
        return _spread_rows(tokens, links, rows, None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative("a permutation")
        return _combine_rows(grad.contiguous(), ctx.saved_tensors[0], None), None, None


class _SpreadWeights(torch.autograd.Function):
    """A row's weight is a weighted copy of the number 1."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, links: Tensor, rows: int) -> Tensor:
        ctx.save_for_backward(weights, links)
        return _spread_rows(weights.new_ones(len(weights), 1), links, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_second_derivative("a permutation")
        weights, links = ctx.saved_tensors
        return _spread_rows_with_dots(weights.new_ones(len(weights), 1), links, weights, grad)[1], None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, links: Tensor, weights: Tensor | None) -> Tensor:
        ctx.row_count = rows.shape[0]
        ctx.save_for_backward(links, weights, rows if ctx.needs_input_grad[2] else None)
        return _combine_rows(rows, links, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        refuse_second_derivative("a permutation")
        links, weights, rows = ctx.saved_tensors
        if rows is None:
            return _spread_rows(grad.contiguous(), links, ctx.row_count, weights), None, None
        grad_rows, grad_weights = _spread_rows_with_dots(grad.contiguous(), links, weights, rows)
        return grad_rows, None, grad_weights


def spread(tokens: Tensor, links: Tensor, rows: int) -> Tensor:
    """Copies each token to its rows. The other rows are zero."""
    if tokens.requires_grad and torch.is_grad_enabled():
        return _Spread.apply(tokens, links, rows)  # type: ignore[no-any-return]
    return _spread_rows(tokens, links, rows, None)


def spread_weights(weights: Tensor, links: Tensor, rows: int) -> Tensor:
    """For each row, the entry of `weights` [tokens, slots] that belongs to its link."""
    return _SpreadWeights.apply(weights.float(), links, rows).squeeze(1).to(weights.dtype)  # type: ignore[no-any-return]


def combine(rows: Tensor, links: Tensor, weights: Tensor | None = None) -> Tensor:
    """Sums each token's rows, times `weights` [tokens, slots]."""
    weights = None if weights is None else weights.float()
    if torch.is_grad_enabled():
        return _Combine.apply(rows, links, weights)  # type: ignore[no-any-return]
    return _combine_rows(rows, links, weights)
