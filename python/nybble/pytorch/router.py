"""The arithmetic of a mixture of experts' router. Scores are computed in float32, or in float64 from float64 logits."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from nybble import _core
from nybble._arguments import check_type, refuse_given, refuse_unless
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.support.operators import check_shape, operator

__all__ = ["fused_compute_score_for_moe_aux_loss", "fused_moe_aux_loss", "fused_topk_with_score_function"]

Tensor = torch.Tensor


def _check_scores(op: str, name: str, values: Tensor) -> None:
    check_type(name, values, Tensor)
    if not values.is_floating_point() or values.itemsize < 2:
        raise ArgumentTypeError(f"{op}: {name} is {values.dtype}, expected a floating-point type of 16 bits or more")
    if values.ndim == 0:
        raise ShapeError(f"{op}: {name} has shape [], expected [..., experts]")


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _check_count(op: str, name: str, count: int, most: int) -> None:
    check_type(name, count, int)
    if not 1 <= count <= most:
        raise ArgumentError(f"{op}: {name} is {count}, expected 1 to {most}")


def _scores(op: str, logits: Tensor, score_function: str) -> Tensor:
    logits = _widened(logits)
    if score_function == "softmax":
        return logits.softmax(-1)
    if score_function == "sigmoid":
        return logits.sigmoid()
    if score_function == "sqrtsoftplus":
        return F.softplus(logits).clamp_min(torch.finfo(logits.dtype).tiny).sqrt()  # at 0 the slope is infinite
    raise ArgumentError(f"{op}: score_function is {score_function!r}, expected 'softmax', 'sigmoid' or 'sqrtsoftplus'")


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _empty_choices(ranks: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return ranks.new_empty((*ranks.shape[:-1], k), dtype=torch.int64), ranks.new_empty(ranks.shape, dtype=torch.bool)


@operator(_empty_choices)
def _choose_experts(ranks: Tensor, k: int) -> tuple[Tensor, Tensor]:
    chosen, mask = _empty_choices(ranks, k)
    _core.choose_experts(ranks, k, chosen, mask)
    return chosen, mask


def _best(ranks: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices of the `k` largest along the last dimension, and their bool map."""
    ranks = ranks.detach()
    if type(ranks) is Tensor and ranks.is_cpu and ranks.dtype != torch.float64:  # there `topk` is slow
        return _choose_experts(ranks, k)
    chosen = ranks.topk(k, sorted=False).indices
    return chosen, ranks.new_zeros(ranks.shape, dtype=torch.bool).scatter_(-1, chosen, True)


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
    strengths = groups.gather(-1, _best(groups, topk // group_topk)[0]).sum(-1)
    kept = _best(strengths, group_topk)[1]
    return groups.where(kept[..., None], -torch.inf).flatten(-2)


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
    refuse_given(op, **unsupported)
    _check_scores(op, "logits", logits)
    _check_count(op, "topk", topk, logits.shape[-1])
    is_softmax, is_grouped = score_function == "softmax", group_topk is not None and group_topk > 0
    # Every score rises with its logit, so often only the chosen experts' are needed.
    scores_last = not use_pre_softmax if is_softmax else expert_bias is None and not is_grouped
    scores = logits if scores_last else _scores(op, logits, score_function)
    ranks = scores
    if expert_bias is not None:
        refuse_unless(f"{op} with 'softmax'", "whether there is an expert_bias", is_softmax, False)
        check_type("expert_bias", expert_bias, Tensor)
        check_shape(op, "expert_bias", expert_bias, logits.shape[-1:], logits.device)
        ranks = ranks.detach() + expert_bias.detach()
    if is_grouped:
        ranks = _in_best_groups(op, _widened(ranks.detach()), topk, num_groups or 0, group_topk or 0)
    chosen, routing_map = _best(ranks, topk)
    weights = scores.gather(-1, chosen)
    if scores_last:
        weights = _scores(op, weights, score_function)
    if not is_softmax and topk > 1:
        weights = _normalized(weights)
    weights = weights * scaling_factor if scaling_factor else weights
    return logits.new_zeros(logits.shape).scatter_(-1, chosen, weights.to(logits.dtype)), routing_map


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, **unsupported: Any
) -> tuple[Tensor, Tensor]:
    """The bool map of each token's `topk` experts, and its scores, which sum to 1 over all experts."""
    op = "fused_compute_score_for_moe_aux_loss"
    refuse_given(op, **unsupported)
    _check_scores(op, "logits", logits)
    scores = _scores(op, logits, score_function)
    _check_count(op, "topk", topk, logits.shape[-1])
    scores = scores if score_function == "softmax" else _normalized(scores)
    return _best(scores, topk)[1], scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The load-balancing loss of the Switch Transformer, from scores [tokens, experts]. It is 0 with no tokens.

    That is `sum(probs.sum(0) * tokens_per_expert) * num_experts * coeff / (topk * total_num_tokens**2)`.
    """
    op = "fused_moe_aux_loss"
    _check_scores(op, "probs", probs)
    if probs.ndim != 2:
        raise ShapeError(f"{op}: probs has shape {list(probs.shape)}, expected [tokens, experts]")
    check_type("tokens_per_expert", tokens_per_expert, Tensor)
    check_shape(op, "tokens_per_expert", tokens_per_expert, probs.shape[1:], probs.device)
    _check_count(op, "topk", topk, num_experts)
    total = total_num_tokens.clamp_min(1) if isinstance(total_num_tokens, Tensor) else max(total_num_tokens, 1)
    load = (_widened(probs).sum(0) * tokens_per_expert).sum()
    return (load / total / total * (num_experts * coeff / topk)).to(probs.dtype)
