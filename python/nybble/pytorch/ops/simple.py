"""Operations without parameters."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from nybble._arguments import check_probability, check_type, integers_of
from nybble._plan import plan_for
from nybble.ops import quantize
from nybble.pytorch.functional.operands import as_matrix
from nybble.pytorch.ops._base import BasicOperation
from nybble.pytorch.runtime.state import LayerState
from nybble.pytorch.support.operators import is_traced, operator

Tensor = torch.Tensor


class Identity(BasicOperation):
    """Returns its input."""

    def forward(self, input: Tensor) -> Tensor:
        return input


class MakeExtraOutput(BasicOperation):
    """Returns its input twice, to start a residual branch. `in_place` is a hint, and does nothing."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return input, input


class AddExtraInput(BasicOperation):
    """Adds an extra input, to end a residual branch. With `in_place`, the sum is written over that input."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, input: Tensor, extra: Tensor) -> Tensor:
        total = extra + input
        if self.in_place:  # autograd forbids `add_` on a leaf
            extra.detach().copy_(total.detach())
        return total


class Reshape(BasicOperation):
    """`x.reshape(shape)`."""

    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(integers_of("shape", shape))

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(self.shape)


class ConstantScale(BasicOperation):
    """`x * scale`."""

    def __init__(self, scale: float) -> None:
        super().__init__()
        check_type("scale", scale, (float, int, Tensor))
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale


class Dropout(BasicOperation):
    """In training, zeroes each element with probability `p` and scales the others to keep the mean."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.dropout_probability = check_probability("p", p)

    def forward(self, input: Tensor) -> Tensor:
        return torch.nn.functional.dropout(input, self.dropout_probability, self.training)


@operator(lambda x, key, role: x.new_empty(x.shape))
def _rounded(x: Tensor, key: str, role: str) -> Tensor:
    """`x` as the plan with this key quantizes `role`. An empty role, or one that it leaves alone, gives a copy."""
    plan = plan_for(key)
    if not {"input": plan.quantizes, "gradient": plan.quantizes_backward}.get(role):
        return x.clone(memory_format=torch.contiguous_format)
    values: Tensor = quantize(as_matrix(x.detach()), plan.schemes[role][0]).dequantize(x.dtype)
    return values.view(x.shape).detach()


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: str, forward: bool, backward: bool) -> Tensor:
        ctx.key = key if backward else None
        return _rounded(x, key, "input" if forward else "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.key is None else _rounded(grad, ctx.key, "gradient"), None, None, None


class Quantize(BasicOperation):
    """Inside `te.autocast`, rounds the input (`forward`) or its gradient (`backward`) as a linear layer would.

    The results are plain tensors of the rounded values. Under delayed scaling each is scaled by its own amax.
    """

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__()
        self.rounds_forward = bool(forward)
        self.rounds_backward = bool(backward)
        self._state = LayerState(experts=0)  # has no scales, but finds the recipe under a compiler or a checkpoint too

    def forward(self, input: Tensor) -> Tensor:
        check_type("input", input, Tensor)
        if is_traced(input):
            key = self._state.traced_key()
        else:
            call = self._state.begin(self._state.handle.device, False, False)
            key = "" if call is None else call.plan.key
        return _Round.apply(input, key, self.rounds_forward, self.rounds_backward) if key else input
