"""Runs operations in order, with as many as possible inside one call of the linear function."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from nybble.errors import ArgumentError
from nybble.pytorch.functional.function import Activated, Norm
from nybble.pytorch.ops._base import as_weights_type
from nybble.pytorch.ops.activations import Activation
from nybble.pytorch.ops.linear import BasicLinear, Bias, Linear
from nybble.pytorch.ops.norms import LayerNorm, RMSNorm, _Norm

Tensor = torch.Tensor
Module = torch.nn.Module


def _is(operations: Sequence[Module], index: int, kind: type[Module]) -> bool:
    """Whether this operation can be fused, which skips its `forward` and its hooks."""
    if index >= len(operations):
        return False
    operation = operations[index]
    has_hooks = (
        operation._forward_hooks
        or operation._forward_pre_hooks
        or operation._backward_hooks
        or operation._backward_pre_hooks
    )
    return type(operation).forward is kind.forward and not has_hooks and "forward" not in operation.__dict__


def _basic(modules: Iterable[Module]) -> list[Module]:
    found: list[Module] = []
    for module in modules:
        found.extend(module.basic_ops if _is([module], 0, Linear) else [module])  # type: ignore[arg-type]
    return found


def _fused_norm(operations: Sequence[Any], index: int) -> Norm | None:
    norm = operations[index]
    if not (_is(operations, index, _Norm) and _is(operations, index + 1, BasicLinear)):
        return None
    if norm.weight.ndim != 1 or norm.weight.dtype != operations[index + 1].weight.dtype:
        return None
    assert isinstance(norm, LayerNorm | RMSNorm)
    bias = norm.bias if isinstance(norm, LayerNorm) else None
    return Norm(norm.weight, bias, norm._kind, float(norm.eps), norm.zero_centered_gamma)


def _run_linear(operations: Sequence[Any], index: int, x: Any, norm: Norm | None) -> tuple[Any, int]:
    """The product at `index` with its bias and, if another product follows, its activation; and the next index."""
    product, bias, activation = operations[index], None, None
    weight, index = product.weight, index + 1
    if _is(operations, index, Bias):
        candidate = operations[index].bias
        if candidate.dtype == weight.dtype and candidate.shape == weight.shape[:1]:
            bias, index = candidate, index + 1
    if (
        _is(operations, index, Activation)
        and _is(operations, index + 1, BasicLinear)
        and not operations[index + 1]._modes
    ):
        function, is_interleaved = operations[index].function, operations[index].glu_interleave_size is not None
        is_odd = function.gated and weight.shape[0] % 2
        if not is_interleaved and not is_odd and operations[index + 1].weight.dtype == weight.dtype:
            activation, index = function, index + 1
    x = x if type(x) is Activated else as_weights_type(x, weight)
    return product._linear("", x, weight, bias, None, norm=norm, activation=activation), index


class Sequential(torch.nn.Sequential):
    """A `torch.nn.Sequential` of operations and plain modules, called as `(input, *extra_inputs)`.

    Operations take the extra inputs in order, and their extra outputs follow the main one. A norm before a linear
    operation, a `Bias` after one, and an activation between two run fused, as in `te.LayerNormMLP`. An operation that
    has hooks runs on its own.
    """

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        modules: Any = [collections.OrderedDict(args[0])] if len(args) == 1 and isinstance(args[0], Mapping) else args
        super().__init__(*modules)

    def __add__(self, other: Iterable[Module]) -> Sequential:
        return Sequential(*self, *other)

    def __iadd__(self, other: Iterable[Module]) -> Sequential:
        return self.extend(list(other))

    def reset_parameters(self) -> None:
        """Initialises the children's parameters, first creating those of operations on the meta device."""
        for module in self:
            if (reset := getattr(module, "reset_parameters", None)) is not None:
                reset()

    def forward(self, input: Tensor, *extra_inputs: Any) -> Any:
        operations = _basic(self)
        expected = sum([getattr(operation, "num_extra_inputs", 0) for operation in operations])
        if len(extra_inputs) != expected:
            raise ArgumentError(f"Sequential: there are {len(extra_inputs)} extra inputs, expected {expected}")
        x, index, extra_outputs = input, 0, []
        while index < len(operations):
            operation, norm = operations[index], _fused_norm(operations, index)
            if norm is not None or _is(operations, index, BasicLinear):
                x, index = _run_linear(operations, index + (norm is not None), x, norm)
                continue
            taken = getattr(operation, "num_extra_inputs", 0)
            x, extra_inputs, index = operation(x, *extra_inputs[:taken]), extra_inputs[taken:], index + 1
            if getattr(operation, "num_extra_outputs", 0):
                x, *extras = x
                extra_outputs.extend(extras)
        return (x, *extra_outputs) if extra_outputs else x
