"""What `te.convert` mixes in ahead of a layer's own class: one class for each kind of layer that it knows."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from nybble.errors import NybbleError
from nybble.pytorch.functional.function import linear
from nybble.pytorch.models.experts import EvenExperts, RoutedExperts
from nybble.pytorch.models.mixins import Mixin
from nybble.pytorch.runtime.state import LayerState
from nybble.pytorch.runtime.state_dict import QuantizingModule

Tensor = torch.Tensor


class Converted(Mixin, QuantizingModule):
    class_prefix = "Quantized"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.create_states()

    def create_states(self) -> None:
        self._nybble_states = {"": LayerState()}


class ConvertedLinear(Converted):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return linear(self._nybble_states[""], self.training, input, self.weight, self.bias, is_first_microbatch)  # type: ignore[no-any-return]


class ConvertedConv1D(Converted):
    """Hugging Face's linear layer that stores [in, out]."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        return linear(self._nybble_states[""], self.training, input, self.weight.t(), self.bias, is_first_microbatch)  # type: ignore[no-any-return]


def conv1d_class() -> type[nn.Module] | None:
    """A model that has one has imported it."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


class _QuantizeProducts(torch.overrides.TorchFunctionMode):
    def __init__(self, state: LayerState, training: bool) -> None:
        super().__init__()
        self.state, self.training, self.count = state, training, 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.linear:
            return func(*args, **(kwargs or {}))
        self.count += 1
        return self._linear(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
        return linear(self.state, self.training, input, weight, bias)


class ConvertedRouter(Converted):
    """Each model's router has a forward of its own, so that runs, with `F.linear` standing for the linear function."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        products = _QuantizeProducts(self._nybble_states[""], self.training)
        with products:
            result = super().forward(*args, **kwargs)
        if products.count == 0 and products.state.is_quantizing():
            raise NybbleError(f"{type(self).__name__} never calls F.linear, so convert cannot include it")
        return result


class _Stacks(Converted):
    """Experts that keep each projection in one parameter of three dimensions."""

    down_proj: Tensor

    def create_states(self) -> None:
        names = ("gate_up_proj" if hasattr(self, "gate_up_proj") else "up_proj", "down_proj")
        self._nybble_states = {name + "_": LayerState(experts=len(self.down_proj)) for name in names}

    def _is_quantizing(self) -> bool:
        answers = [state.is_quantizing() for state in self._nybble_states.values()]  # each must see the call
        return all(answers)

    def _project(self, name: str, x: Tensor, m_splits: Sequence[int] | Tensor, is_transposed: bool) -> Tensor:
        weight, bias = getattr(self, name), getattr(self, name + "_bias", None)
        state = self._nybble_states[name + "_"]
        return linear(state, self.training, x, weight.mT if is_transposed else weight, bias, m_splits=m_splits)  # type: ignore[no-any-return]


class ConvertedExperts(_Stacks, RoutedExperts):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._routed(*args, **kwargs) if self._is_quantizing() else super().forward(*args, **kwargs)


class ConvertedLlama4Experts(_Stacks, EvenExperts):
    def forward(self, hidden_states: Tensor) -> Any:
        return self._routed(hidden_states) if self._is_quantizing() else super().forward(hidden_states)
