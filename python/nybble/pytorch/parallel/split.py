"""How tensor parallelism shares out a layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from nybble._arguments import check_size, check_type
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.parallel import collectives


class Ranks(NamedTuple):
    """A layer's tensor-parallel group. Its name is "" until it is known."""

    size: int = 1
    name: str = ""
    rank: int = 0

    @classmethod
    def of(cls, owner: str, tp_group: Any, tp_size: int = 1) -> Ranks:
        """A group overrides `tp_size`."""
        if tp_group is not None:
            check_type("tp_group", tp_group, torch.distributed.ProcessGroup)
            return cls(tp_group.size(), collectives.name_of("tp_group", tp_group), tp_group.rank())
        tp_size = check_size(owner, "tp_size", tp_size, 1)
        return cls(tp_size)

    def share_of(self, owner: str, name: str, count: int) -> int:
        if count % self.size:
            raise ArgumentError(f"{owner}: {name} is {count}, expected a multiple of tp_size, {self.size}")
        return count // self.size

    def check_known(self) -> None:
        if not self.name:
            raise ArgumentError(f"tp_size is {self.size}, but there is no group: call set_tensor_parallel_group first")


def check_mode(owner: str, parallel_mode: str | None) -> str | None:
    if parallel_mode not in (None, "column", "row"):
        raise ArgumentError(f"{owner}: parallel_mode is {parallel_mode!r}, expected None, 'column' or 'row'")
    return parallel_mode


class Split(NamedTuple):
    """One product's share of the work, in literals.

    Attributes:
        mode: A "column" product has some of the output features, and a "row" product some of the input features.
        outside: How the tokens lie on the side that has all features: "replicated"; split along the "sequence"; or
            replicated with sums left "partial", for the caller to finish.
    """

    mode: str
    outside: str
    size: int
    group_name: str

    @property
    def group(self) -> Any:
        return collectives.group_called(self.group_name)

    def gathers(self, role: str) -> bool:
        return self.outside == "sequence" and role == ("input" if self.mode == "column" else "gradient")

    def dimension(self, role: str) -> int | None:
        """Along which the ranks share out the matrix of `role`, if they do."""
        if role == "weight":
            return 0 if self.mode == "column" else 1
        if role == ("gradient" if self.mode == "column" else "input"):
            return 1
        return 0 if self.outside == "sequence" else None

    def reduce(self, partial: torch.Tensor) -> collectives.Pending:
        if self.outside == "partial":
            return lambda: partial
        finish = collectives.reduce_scatter if self.outside == "sequence" else collectives.all_reduce
        return finish(partial, self.group)

    def leading_shape(self, shape: Sequence[int], role: str) -> Sequence[int]:
        """That of the result of the pass which takes the operand of `role`, from that operand's shape."""
        if self.outside != "sequence":
            return shape[:-1]
        if len(shape) < 2:
            raise ShapeError(f"linear: input has shape {list(shape)}, but sequence_parallel needs a first dimension")
        resized = collectives.gathered_shape if self.gathers(role) else collectives.scattered_shape
        return resized(shape, self.size)[:-1]


def mark_parallel(parameter: torch.Tensor, dimension: int | None) -> None:
    """Sets the attributes that Megatron-LM reads."""
    vars(parameter).update(
        tensor_model_parallel=dimension is not None,
        partition_dim=-1 if dimension is None else dimension,
        partition_stride=1,
    )
