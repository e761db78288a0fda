"""Linear layers whose parameters are DTensors, as `torch.distributed.tensor.parallel` leaves them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.parallel.split import Split

Tensor = torch.Tensor


def is_dtensor(weight: object) -> bool:
    return hasattr(weight, "placements")


def sharded_linear(x: Any, weight: Any, bias: Any, multiply: Callable[..., Tensor]) -> Tensor:
    """`multiply(x, weight, bias, split)` computes on this rank's shards. DTensor finishes the sums that it leaves."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh, placements = weight.device_mesh, weight.placements
    if mesh.ndim != 1 or weight.ndim != 2 or placements[0].is_partial():
        raise ArgumentError(
            f"linear: weight is a DTensor of shape {list(weight.shape)} placed as {placements}, "
            "expected a matrix that is sharded or replicated on a mesh of one dimension"
        )
    for name, operand in (("input", x), ("bias", bias)):
        if operand is not None and not isinstance(operand, DTensor):
            raise ArgumentTypeError(f"linear: {name} is a plain tensor, expected a DTensor like the weight")

    def local(tensor: Any, placement: Any, gradient: Any = None) -> Any:
        return tensor.redistribute(mesh, [placement]).to_local(grad_placements=[gradient or placement])

    def placed(y: Tensor, placement: Any) -> Tensor:
        shape = torch.Size((*x.shape[:-1], weight.shape[0]))
        strides = torch._prims_common.make_contiguous_strides_for(shape)
        return DTensor.from_local(y, mesh, [placement], shape=shape, stride=tuple(strides))

    if placements[0].is_replicate():
        own_bias = None if bias is None else local(bias, Replicate())
        return placed(multiply(local(x, Replicate()), weight.to_local(), own_bias, None), Replicate())
    split = Split("column" if placements[0].dim == 0 else "row", "partial", mesh.size(), mesh.get_group().group_name)
    if split.mode == "column":
        own_bias = None if bias is None else local(bias, Shard(0))
        return placed(multiply(local(x, Replicate(), Partial()), weight.to_local(), own_bias, split), Shard(x.ndim - 1))
    y = multiply(local(x, Shard(x.ndim - 1)), weight.to_local(), None, split)
    if bias is not None:  # on one rank, so that the sum has it once. Every rank gets its gradient.
        own_bias = local(bias, Replicate()).to(y.dtype)
        y = y + (own_bias if mesh.get_local_rank() == 0 else own_bias - own_bias.detach())
    return placed(y, Partial())
