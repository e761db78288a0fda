"""The loss of a language model, with no softmax kept in memory."""

from __future__ import annotations

from typing import Any

import torch

from nybble import _core
from nybble._arguments import check_integer, check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.parallel.collectives import name_of
from nybble.pytorch.parallel.loss import SplitCrossEntropy
from nybble.pytorch.support.operators import (
    check_integers,
    check_shape,
    check_values,
    operator,
    refuse_second_derivative,
)

__all__ = ["parallel_cross_entropy"]

Tensor = torch.Tensor
_OP = "parallel_cross_entropy"


def _empty_results(logits: Tensor, target: Tensor, ignored: int, smoothing: float, mean: bool) -> tuple[Tensor, Tensor]:
    losses = logits.new_empty(() if mean else target.shape, dtype=torch.float32)
    return losses, losses.new_empty(2 * target.numel() + int(mean))


@operator(_empty_results)
def _cross_entropy(logits: Tensor, target: Tensor, ignored: int, smoothing: float, mean: bool) -> tuple[Tensor, Tensor]:
    return _core.cross_entropy(logits, target.contiguous(), ignored, smoothing, mean)


@operator(lambda logits, *_: logits.new_empty(logits.shape))
def _cross_entropy_backward(
    logits: Tensor, target: Tensor, ignored: int, smoothing: float, mean: bool, normalizers: Tensor, grad: Tensor
) -> Tensor:
    options = target.contiguous(), ignored, smoothing, mean
    return _core.cross_entropy_backward(logits, *options, normalizers, grad.contiguous())  # type: ignore[no-any-return]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, ignored: int, smoothing: float, mean: bool) -> Tensor:
        losses, normalizers = _cross_entropy(logits, target, ignored, smoothing, mean)
        ctx.save_for_backward(logits, target, normalizers)
        ctx.options = ignored, smoothing, mean
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative(_OP)
        logits, target, normalizers = ctx.saved_tensors
        ignored, smoothing, mean = ctx.options
        return _cross_entropy_backward(logits, target, ignored, smoothing, mean, normalizers, grad), *[None] * 4


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: Any = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
) -> Tensor:
    """The float32 cross entropy of each token. `inp` is left as it is, and backward keeps only two floats a token more.

    Args:
        inp: Logits, with the classes last.
        target: A class for each token. Any other number raises on a CPU, and gives NaN on a GPU.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        reduce_loss: Returns the mean over the tokens that are not ignored, or 0 if there are none.
        dist_process_group: Its ranks share out the classes evenly and in order, and all pass the same targets.
        ignore_idx: A target whose token has a loss and gradients of 0.
        is_cg_capturable: A speed hint, which does nothing: no call waits for a GPU.
    """
    check_values(_OP, "inp", inp)
    if inp.ndim < 2 or inp.shape[-1] == 0:
        raise ShapeError(f"{_OP}: inp has shape {list(inp.shape)}, expected [..., tokens, classes]")
    check_integers(_OP, "target", target)
    check_shape(_OP, "target", target, inp.shape[:-1], inp.device)
    check_type("label_smoothing", label_smoothing, (int, float))
    check_integer("ignore_idx", ignore_idx, bits=64)
    if dist_process_group is not None:
        check_type("dist_process_group", dist_process_group, torch.distributed.ProcessGroup)
    if dist_process_group is not None and dist_process_group.size() > 1:
        if not 0 <= label_smoothing <= 1:
            raise ArgumentError(f"{_OP}: label_smoothing is {label_smoothing}, expected 0 to 1")
        options = ignore_idx, float(label_smoothing), name_of("dist_process_group", dist_process_group)
        losses: Tensor = SplitCrossEntropy.apply(inp, target.long(), *options)
        return losses.sum() / (target != ignore_idx).sum().clamp(min=1) if reduce_loss else losses
    return _CrossEntropy.apply(inp, target.long(), ignore_idx, float(label_smoothing), bool(reduce_loss))  # type: ignore[no-any-return]
