"""Attention one piece at a time. It takes every problem, on any device.

A piece goes to the kernel behind `scaled_dot_product_attention` on a CPU, called directly because the backward pass
needs its denominators. What that kernel lacks (dropout, a bias's gradient, the largest score) takes matrix products.
"""

from __future__ import annotations

import torch

from nybble.pytorch.attention._common import dropout_mask
from nybble.pytorch.attention._pieces import Piece, additive_mask, hidden_corners, needs_mask, pieces
from nybble.pytorch.attention._problem import Problem, Result

Tensor = torch.Tensor

FEWEST_UNMASKED_KEYS = 16
"""With less than a vector of keys and no mask, PyTorch's CPU kernel gives zeros for a query that holds a NaN."""


def _is_fused(problem: Problem) -> bool:
    return problem.query.is_cpu and problem.dropout == 0


def _operands(problem: Problem, piece: Piece) -> list[Tensor]:
    """Heads first."""
    return [
        x.transpose(1, 2) for x in (problem.query[piece.queries], problem.key[piece.keys], problem.value[piece.keys])
    ]


def _fused_mask(problem: Problem, piece: Piece) -> tuple[Tensor | None, bool]:
    """The fused kernel's `attn_mask` and `is_causal`."""
    if needs_mask(problem, piece) or piece.shape[1] < FEWEST_UNMASKED_KEYS:
        return additive_mask(problem, piece), False
    return None, hidden_corners(problem, piece)[1]


def _fused_forward(problem: Problem, piece: Piece) -> tuple[Tensor, Tensor]:
    kernel = torch._scaled_dot_product_flash_attention_for_cpu
    query, key, value = _operands(problem, piece)
    mask, is_causal = _fused_mask(problem, piece)
    if piece.shape[0] > 1 or mask is not None:
        return kernel(query, key, value, is_causal=is_causal, attn_mask=mask, scale=problem.scale)
    out, log_sums = kernel(fold_heads(query, key), key, value, scale=problem.scale)
    return unfold_heads(out, query), unfold_heads(log_sums[..., None], query)[..., 0]


def fold_heads(query: Tensor, key: Tensor) -> Tensor:
    """Makes a lone token's heads the queries of their group, so that they share one pass over its keys."""
    folded = _by_group(query, key)
    # In a 16-bit type, PyTorch's CPU kernel takes twice as long for one query as for two.
    return torch.cat([folded, folded], 2) if folded.shape[2] == 1 and query.element_size() == 2 else folded


def unfold_heads(out: Tensor, query: Tensor) -> Tensor:
    return out[:, :, :1] if out.shape[1] == query.shape[1] else out.flatten(1, 2).unsqueeze(2)


def _by_group(x: Tensor, key: Tensor) -> Tensor:
    """[sequences, heads, queries, n] as [sequences, groups, the queries of all the group's heads, n]."""
    return x.reshape(*key.shape[:2], -1, x.shape[-1])


def _scores(problem: Problem, piece: Piece, query: Tensor, key: Tensor) -> Tensor:
    scores = (_by_group(query * problem.scale, key) @ key.mT).view(*query.shape[:3], -1)
    return scores.add_(additive_mask(problem, piece))


def _dropout_generator(problem: Problem) -> torch.Generator | None:
    if problem.dropout_state is None:
        return None
    return torch.Generator(problem.query.device).manual_seed(int(problem.dropout_state[0]))


def _dropout_factors(problem: Problem, weights: Tensor, generator: torch.Generator) -> Tensor:
    keep, factor = dropout_mask(weights, problem.dropout, generator)
    return keep.view(torch.uint8).to(weights.dtype).mul_(factor)


def _explicit_forward(
    problem: Problem, piece: Piece, generator: torch.Generator | None, max_logit: Tensor
) -> tuple[Tensor, Tensor]:
    query, key, value = (x.to(problem.sum_dtype) for x in _operands(problem, piece))
    scores = _scores(problem, piece, query, key)
    largest = scores.amax(-1, keepdim=True)
    torch.maximum(max_logit, largest.amax((0, 2, 3)), out=max_logit)
    sees_nothing = largest.isneginf()
    weights = scores.sub_(largest.masked_fill_(sees_nothing, 0)).exp_()
    sums = weights.sum(-1, keepdim=True).masked_fill_(sees_nothing, 1)
    if generator is not None:
        weights *= _dropout_factors(problem, weights, generator)
    out = (_by_group(weights, key) @ value).view(query.shape).div_(sums)
    return out, (largest + sums.log()).squeeze(-1)


def forward(problem: Problem) -> Result:
    result = Result.blank(problem)
    is_fused = _is_fused(problem) and not problem.needs_max_logit
    generator = _dropout_generator(problem)
    for piece in pieces(problem, is_fused):
        if is_fused:
            out, log_sums = _fused_forward(problem, piece)
        else:
            out, log_sums = _explicit_forward(problem, piece, generator, result.max_logit)
        result.out[piece.queries] = out.transpose(1, 2)
        result.log_sums.permute(1, 2, 0)[piece.queries] = log_sums.transpose(1, 2)
    return result


def _fused_backward(problem: Problem, piece: Piece, grad: Tensor, out: Tensor, log_sums: Tensor) -> list[Tensor]:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    mask, is_causal = _fused_mask(problem, piece)
    operands = _operands(problem, piece)
    return list(kernel(grad, *operands, out, log_sums, 0.0, is_causal, attn_mask=mask, scale=problem.scale))


def _explicit_backward(
    problem: Problem, piece: Piece, grad: Tensor, out: Tensor, log_sums: Tensor, generator: torch.Generator | None
) -> list[Tensor]:
    """The gradients of the queries, keys, values and scores."""
    query, key, value, grad = (x.to(problem.sum_dtype) for x in (*_operands(problem, piece), grad))
    weights = _scores(problem, piece, query, key).sub_(log_sums[..., None]).exp_()
    kept = weights if generator is None else _dropout_factors(problem, weights, generator).mul_(weights)
    grouped_grad = _by_group(grad, key)
    grad_value = _by_group(kept, key).mT @ grouped_grad
    grad_scores = (grouped_grad @ value.mT).view(weights.shape).mul_(kept)
    grad_scores.addcmul_(weights, (grad * out).sum(-1, keepdim=True), value=-1)
    grad_query = (_by_group(grad_scores, key) @ key).view(query.shape).mul_(problem.scale)
    grad_key = _by_group(grad_scores, key).mT @ _by_group(query * problem.scale, key)
    return [grad_query, grad_key, grad_value, grad_scores]


def backward(problem: Problem, grad: Tensor, out: Tensor, log_sums: Tensor, needs_bias_grad: bool) -> list[Tensor]:
    """The gradients of the queries, keys and values, and of the bias if it is needed."""
    summed = [problem.key, problem.value, *([problem.bias] if needs_bias_grad and problem.bias is not None else [])]
    grad_query = problem.query.new_zeros(problem.query.shape)
    sums = [x.new_zeros(x.shape, dtype=problem.sum_dtype) for x in summed]
    is_fused = _is_fused(problem) and not needs_bias_grad
    generator = _dropout_generator(problem)
    for piece in pieces(problem, is_fused):
        saved = [x[piece.queries].transpose(1, 2) for x in (grad, out, log_sums.permute(1, 2, 0))]
        if is_fused:
            grads = _fused_backward(problem, piece, *saved)
        else:
            grads = _explicit_backward(problem, piece, saved[0], saved[1], saved[2], generator)
        grad_query[piece.queries] = grads[0].transpose(1, 2)
        sums[0][piece.keys].add_(grads[1].transpose(1, 2))
        sums[1][piece.keys].add_(grads[2].transpose(1, 2))
        if needs_bias_grad:
            part = piece.part_of(sums[2])
            part += grads[3].sum_to_size(part.shape)
    return [grad_query, *(total.to(x.dtype) for total, x in zip(sums, summed, strict=True))]
