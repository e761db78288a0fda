"""The cross entropy of logits whose classes the ranks share out. Four floats a token cross, in one collective."""

from __future__ import annotations

from typing import Any

import torch

from nybble import _core
from nybble.errors import ArgumentError
from nybble.pytorch.parallel import collectives
from nybble.pytorch.support.operators import operator, refuse_second_derivative

Tensor = torch.Tensor


def _own_targets(logits: Tensor, target: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """Whether this rank has each token's target; a class of its own, which is then that one; and that class's logit."""
    classes = logits.shape[-1]
    shifted = (target - rank * classes).contiguous()
    own = shifted.clamp(0, classes - 1)
    return own == shifted, own, logits.gather(-1, own.unsqueeze(-1)).squeeze(-1).float()


def _empty_results(logits: Tensor, target: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(target.shape, dtype=torch.float32)
    return losses, losses.new_empty(*target.shape, 2)


@operator(_empty_results)
def _split_cross_entropy(
    logits: Tensor, target: Tensor, ignored: int, smoothing: float, group_name: str
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its largest logit and sum of exponentials."""
    group = collectives.group_called(group_name)
    classes = logits.shape[-1] * group.size()
    is_bad = ((target < 0) | (target >= classes)) & (target != ignored)
    if logits.is_cpu and is_bad.any():
        first = int(target[is_bad][0])
        raise ArgumentError(
            f"cross_entropy: a target is {first}, expected 0 to {classes - 1}, or {ignored} to ignore it"
        )
    is_own, own, logit = _own_targets(logits, target, group.rank())
    normalizers = _core.cross_entropy(logits, own, -1, 0.0, False)[1].view(*target.shape, 2)
    total = logits.sum(-1, dtype=torch.float32) if smoothing else torch.zeros_like(logit)
    message = torch.stack([*normalizers.unbind(-1), logit.where(is_own, 0), total])
    maxima, sums, targets, totals = collectives.all_gather(message[None], group)().unbind(1)

    largest = maxima.amax(0)
    summed = (sums * (maxima - largest).exp()).sum(0).masked_fill(is_bad, torch.nan)
    losses = summed.log() + (1 - smoothing) * (largest - targets.sum(0))
    if smoothing:
        losses += smoothing * (largest - totals.sum(0) / classes)
    return losses.masked_fill(target == ignored, 0), torch.stack([largest, summed], -1)


@operator(lambda logits, *_: logits.new_empty(logits.shape))
def _split_cross_entropy_backward(
    logits: Tensor, target: Tensor, ignored: int, smoothing: float, group_name: str, normalizers: Tensor, grad: Tensor
) -> Tensor:
    group = collectives.group_called(group_name)
    is_ignored, spread = target == ignored, smoothing / group.size()
    is_own, own, logit = _own_targets(logits, target, group.rank())
    result: Tensor = _core.cross_entropy_backward(
        logits, own.masked_fill(is_ignored, -1), -1, spread, False, normalizers.flatten(), grad.contiguous()
    )
    # The kernel took `own` for the target, with this rank's share of the smoothing.
    largest, summed = normalizers.unbind(-1)
    at_own = grad * ((logit - largest).exp() / summed - spread / logits.shape[-1] - (1 - smoothing) * is_own)
    return result.scatter_(-1, own.unsqueeze(-1), at_own.masked_fill(is_ignored, 0).to(result.dtype).unsqueeze(-1))


class SplitCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignored: int, smoothing: float, group_name: str) -> Tensor:
        losses, normalizers = _split_cross_entropy(logits, target, ignored, smoothing, group_name)
        ctx.save_for_backward(logits, target, normalizers)
        ctx.options = ignored, smoothing, group_name
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("parallel_cross_entropy")
        logits, target, normalizers = ctx.saved_tensors
        ignored, smoothing, group_name = ctx.options
        result = _split_cross_entropy_backward(logits, target, ignored, smoothing, group_name, normalizers, grad)
        return result, None, None, None, None
