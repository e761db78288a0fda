"""Rotary embeddings under autograd, fused with the split of one projection into queries, keys and values.

`fused` is [tokens, tokens, groups, heads, channels], and `heads` shares out its fourth dimension. The first parts are
turned, one for each tensor of `angles`. The backward pass turns their gradients straight into that of `fused`.
"""

from collections.abc import Sequence
from typing import Any

import torch

from nybble import _core
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.attention._common import check_device
from nybble.pytorch.support.operators import operator, refuse_second_derivative

Tensor = torch.Tensor


def _bytes_of(positions: Tensor | None) -> Tensor | None:
    return None if positions is None else positions.contiguous().view(-1).view(torch.uint8)


def _empty_parts(fused: Tensor, heads: Sequence[int], *_: Any) -> list[Tensor]:
    return [fused.new_empty(*fused.shape[:3], count, fused.shape[4]) for count in heads]


@operator(_empty_parts)
def _rope_split(
    fused: Tensor,
    heads: Sequence[int],
    angles: Sequence[Tensor],
    positions: Tensor | None,
    sequence_first: bool,
    interleaved: bool,
) -> list[Tensor]:
    parts = fused.split_with_sizes(list(heads), 3) if len(heads) > 1 else [fused]
    where = _bytes_of(positions)
    turned = [
        _core.rope(x, turn, where, sequence_first, interleaved, False, None)
        for x, turn in zip(parts, angles, strict=False)
    ]
    # Copied, because a view would keep all of `fused` alive until the backward pass.
    return turned + [x.clone(memory_format=torch.contiguous_format) for x in parts[len(angles) :]]


def _empty_joined(grads: Sequence[Tensor]) -> Tensor:
    outer, inner, groups, _, channels = grads[0].shape
    return grads[0].new_empty(outer, inner, groups, sum(grad.shape[3] for grad in grads), channels)


@operator(lambda first, others, *_: _empty_joined([first, *others]))
def _rope_join(
    first: Tensor,
    others: Sequence[Tensor],
    angles: Sequence[Tensor],
    positions: Tensor | None,
    sequence_first: bool,
    interleaved: bool,
) -> Tensor:
    how = _bytes_of(positions), sequence_first, interleaved, True
    if not others:
        return _core.rope(first, angles[0], *how, None)  # type: ignore[no-any-return]
    grads = [first, *others]
    joined = _empty_joined(grads)
    for index, part in enumerate(joined.split_with_sizes([grad.shape[3] for grad in grads], 3)):
        if index < len(angles):
            _core.rope(grads[index], angles[index], *how, part)
        else:
            part.copy_(grads[index])
    return joined


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Tensor, rest: tuple[Any, ...]) -> tuple[Tensor, ...]:
        _, angles, positions, sequence_first, interleaved = rest
        ctx.save_for_backward(positions, *angles)
        ctx.options = sequence_first, interleaved
        return tuple(_rope_split(fused, *rest))

    @staticmethod
    def backward(ctx: Any, first: Tensor, *others: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative("a rotary embedding")
        positions, *angles = ctx.saved_tensors
        return _rope_join(first, list(others), angles, positions, *ctx.options), None


def angle_table(name: str, freqs: Tensor, x: Tensor, length: int) -> Tensor:
    """`freqs` as float32 [positions, r], checked for the channels of `x` and for `length` positions."""
    check_device(name, freqs, x.device)
    if not freqs.is_floating_point():
        raise ArgumentTypeError(f"{name} is {freqs.dtype}, expected floating-point angles")
    shape = freqs.shape
    if len(shape) != 4 or shape[1:3] != (1, 1) or shape[0] < length or shape[3] % 2 or shape[3] > x.shape[-1]:
        raise ShapeError(
            f"{name} has shape {list(shape)}, expected [{length} or more, 1, 1, r] with an even r up to {x.shape[-1]}"
        )
    if freqs.requires_grad and torch.is_grad_enabled():
        raise ArgumentError(f"{name} requires a gradient, but angles are constants: detach it")
    return (freqs.detach() if freqs.requires_grad else freqs).flatten(1).float()


def split_and_rotate(
    fused: Tensor,
    heads: list[int],
    angles: list[Tensor],
    positions: Tensor | None,
    sequence_first: bool,
    interleaved: bool,
) -> list[Tensor]:
    """The parts, with their groups and heads merged. `positions` has an int32 for each token, or -1 to leave it."""
    rest = heads, angles, positions, sequence_first, interleaved
    if not angles:
        parts = fused.split_with_sizes(heads, 3) if len(heads) > 1 else [fused]
    elif fused.requires_grad and torch.is_grad_enabled():
        parts = _Rotation.apply(fused, rest)
    else:
        parts = _rope_split(fused, *rest)
    return [part.flatten(2, 3) for part in parts]
