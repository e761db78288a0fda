"""The arithmetic of a mixture of experts' router. Scores are computed in float32, or in float64 from float64 logits."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from nybble._arguments import check_type, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch._operators import check_shape

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]

Tensor = torch.Tensor


def _widened(op: str, name: str, values: Tensor) -> Tensor:
    check_type(name, values, Tensor)
    if not values.is_floating_point():
        raise ArgumentTypeError(f"{op}: {name} is {values.dtype}, expected a floating-point type")
    if values.ndim == 0:
        raise ShapeError(f"{op}: {name} has shape [], expected [..., experts]")
    return values if values.dtype == torch.float64 else values.float()


def _check_count(op: str, name: str, count: int, most: int) -> None:
    check_type(name, count, int)
    if not 1 <= count <= most:
        raise ArgumentError(f"{op}: {name} is {count}, expected 1 to {most}")


def _scores(op: str, logits: Tensor, score_function: str) -> Tensor:
    if score_function == "softmax":
        return logits.softmax(-1)
    if score_function == "sigmoid":
        return logits.sigmoid()
    if score_function == "sqrtsoftplus":
        return F.softplus(logits).clamp_min(torch.finfo(logits.dtype).tiny).sqrt()  # at 0 the slope is infinite
    raise ArgumentError(f"{op}: score_function is {score_function!r}, expected 'softmax', 'sigmoid' or 'sqrtsoftplus'")


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _mask_of(chosen: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.bool).scatter_(-1, chosen, True)


def _in_best_groups(op: str, ranks: Tensor, topk: int, num_groups: int, group_topk: int) -> Tensor:
    """`ranks`, with -Inf outside each token's best groups."""
    experts = ranks.shape[-1]
    _check_count(op, "num_groups", num_groups, experts)
    _check_count(op, "group_topk", group_topk, min(num_groups, topk))
    if experts % num_groups or topk > group_topk * (experts // num_groups):
        raise ArgumentError(
            f"{op}: num_groups is {num_groups}, expected it to divide {experts} experts so that {group_topk} groups "
            f"hold at least {topk}"
        )
    groups: Tensor = ranks.unflatten(-1, (num_groups, experts // num_groups))
    strengths = groups.topk(topk // group_topk, sorted=False).values.sum(-1)
    kept = _mask_of(strengths.topk(group_topk, sorted=False).indices, strengths)
    return groups.where(kept[..., None], -torch.inf).flatten(-2)


def _refuse_all(op: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is not None:
            raise ArgumentError(f"{op}: {name} is given, but it is not supported")


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    **unsupported: Any,
) -> tuple[Tensor, Tensor]:
    """Each token's weights, zero off its `topk` experts, and the bool map of those. Both are shaped like `logits`.

    Args:
        use_pre_softmax: With "softmax", takes it over all experts and not over the chosen ones.
        num_groups, group_topk: Chooses only within the `group_topk` best of `num_groups` equal groups. A group is as
            good as the sum of its `topk // group_topk` best experts.
        scaling_factor: Multiplies the weights, unless it is None or 0.
        score_function: "softmax", "sigmoid" or "sqrtsoftplus". The last two sum to 1 over the chosen if `topk > 1`.
        expert_bias: Is added to those two for the choice alone, and gets no gradient.
        unsupported: Transformer Engine's other forms of the map, and its histograms, are refused.
    """
    op = "fused_topk_with_score_function"
    _refuse_all(op, unsupported)
    wide = _widened(op, "logits", logits)
    _check_count(op, "topk", topk, logits.shape[-1])
    is_softmax = score_function == "softmax"
    scores = wide if is_softmax and not use_pre_softmax else _scores(op, wide, score_function)
    ranks = scores.detach()
    if expert_bias is not None:
        refuse_unless(f"{op} with 'softmax'", "whether there is an expert_bias", is_softmax, False)
        check_type("expert_bias", expert_bias, Tensor)
        check_shape(op, "expert_bias", expert_bias, logits.shape[-1:], logits.device)
        ranks = ranks + expert_bias.detach()
    if group_topk is not None and group_topk > 0:
        ranks = _in_best_groups(op, ranks, topk, num_groups or 0, group_topk)
    chosen = ranks.topk(topk, sorted=False).indices
    weights = scores.gather(-1, chosen)
    if is_softmax and not use_pre_softmax:
        weights = weights.softmax(-1)
    elif not is_softmax and topk > 1:
        weights = _normalized(weights)
    weights = weights * scaling_factor if scaling_factor else weights
    return logits.new_zeros(logits.shape).scatter(-1, chosen, weights.to(logits.dtype)), _mask_of(chosen, logits)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, **unsupported: Any
) -> tuple[Tensor, Tensor]:
    """The bool map of each token's `topk` experts, and its scores, which sum to 1 over all experts."""
    op = "fused_compute_score_for_moe_aux_loss"
    _refuse_all(op, unsupported)
    scores = _scores(op, _widened(op, "logits", logits), score_function)
    _check_count(op, "topk", topk, logits.shape[-1])
    scores = scores if score_function == "softmax" else _normalized(scores)
    return _mask_of(scores.detach().topk(topk, sorted=False).indices, logits), scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The load-balancing loss of the Switch Transformer, from scores [tokens, experts]. It is 0 with no tokens.

    That is `sum(probs.sum(0) * tokens_per_expert) * num_experts * coeff / (topk * total_num_tokens**2)`.
    """
    op = "fused_moe_aux_loss"
    wide = _widened(op, "probs", probs)
    if probs.ndim != 2:
        raise ShapeError(f"{op}: probs has shape {list(probs.shape)}, expected [tokens, experts]")
    check_type("tokens_per_expert", tokens_per_expert, Tensor)
    check_shape(op, "tokens_per_expert", tokens_per_expert, probs.shape[1:], probs.device)
    _check_count(op, "topk", topk, num_experts)
    total = total_num_tokens.clamp_min(1) if isinstance(total_num_tokens, Tensor) else max(total_num_tokens, 1)
    load = (wide.sum(0) * tokens_per_expert).sum()
    return (load / total / total * (num_experts * coeff / topk)).to(probs.dtype)
