"""Collectives with gradients, which a compiler can trace. Each takes the name of its group, and the group's size."""

from __future__ import annotations

from typing import Any

import torch

from nybble.errors import ShapeError
from nybble.pytorch.parallel import collectives
from nybble.pytorch.support.operators import operator

Tensor = torch.Tensor
_ADJOINTS = {"all_gather": "reduce_scatter", "reduce_scatter": "all_gather"}


def _empty_result(x: Tensor, kind: str, group_name: str, ranks: int) -> Tensor:
    if kind == "all_reduce":
        return x.new_empty(x.shape)
    resized = collectives.gathered_shape if kind == "all_gather" else collectives.scattered_shape
    return x.new_empty(resized(x.shape, ranks))


@operator(_empty_result)
def _collective(x: Tensor, kind: str, group_name: str, ranks: int) -> Tensor:
    source = x.clone(memory_format=torch.contiguous_format) if kind == "all_reduce" else x
    return getattr(collectives, kind)(source, collectives.group_called(group_name))()  # type: ignore[no-any-return]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, group_name: str, ranks: int) -> Tensor:
        ctx.how = kind, group_name, ranks
        return _collective(x, kind, group_name, ranks)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kind, group_name, ranks = ctx.how
        return grad if kind == "all_reduce" else _collective(grad, _ADJOINTS[kind], group_name, ranks), None, None, None


def communicate(x: Tensor, kind: str, group_name: str, ranks: int) -> Tensor:
    """Runs "all_gather" or "reduce_scatter" along dimension 0, or "all_reduce", whose gradient is unchanged."""
    if x.ndim == 0 and kind != "all_reduce":
        raise ShapeError(f"{kind}: input has shape [], expected a first dimension")
    return _Collective.apply(x, kind, group_name, ranks)  # type: ignore[no-any-return]
