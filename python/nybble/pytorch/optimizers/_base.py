"""What the fused optimizers share: gathering tensors for C++, quantized weights, and `GradScaler`."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._compile import _disable_dynamo

from nybble._arguments import check_type
from nybble.errors import ArgumentError, ArgumentTypeError, ShapeError
from nybble.pytorch.stored.tensor import QuantizedTensor

Tensor = torch.Tensor
Group = dict[str, Any]
Parameters = Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]]


def check_range(owner: str, name: str, value: float | Tensor, end: float = math.inf) -> None:
    check_type(name, value, (int, float, Tensor))
    if not 0 <= float(value) < end:
        raise ArgumentError(f"{owner}: {name} is {value}, expected at least 0 and less than {end}")


def _shards(parameter: Any, grad: Any, *states: Any) -> list[Any]:
    if grad.placements != parameter.placements:
        grad = grad.redistribute(placements=parameter.placements)
    return [None if tensor is None else tensor.to_local() for tensor in (parameter, grad, *states)]


class Batch:
    """Updates that one rule applies to."""

    def __init__(self) -> None:
        self.by_device: dict[int, list[tuple[Tensor | None, ...]]] = collections.defaultdict(list)
        self.parameters: list[Tensor] = []
        self.afterwards: list[Callable[[], object]] = []

    def add(
        self, parameter: Tensor, grad: Tensor, first: Tensor | None, second: Tensor | None, master: Tensor | None
    ) -> None:
        """`first` and `second` are the moments."""
        if grad.layout is not torch.strided:
            raise ArgumentTypeError(f"a gradient has layout {grad.layout}, expected a dense one")
        self.parameters.append(parameter)
        if type(grad) is not Tensor and hasattr(parameter, "placements"):  # a DTensor: each rank updates its shard
            parameter, grad, first, second, master = _shards(parameter, grad, first, second, master)
        values, rounded = (parameter, None) if master is None else (master, parameter)
        if isinstance(parameter, QuantizedTensor):
            if master is None:
                values = parameter.keep_master()
            else:
                parameter.drop_master()
            rounded = None
            self.afterwards.append(functools.partial(parameter._store.quantize, values))
        tensors = values, grad, first, second, rounded
        is_plain = parameter.is_contiguous() and grad.is_contiguous()
        self.by_device[grad.get_device()].append(tensors if is_plain else self._in_memory_order(parameter, tensors))

    def _in_memory_order(self, parameter: Tensor, tensors: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        """Contiguous tensors for C++. Only one that is not laid out like a dense `parameter` is copied."""
        order = sorted(range(parameter.ndim), key=parameter.stride, reverse=True)

        def contiguous(tensor: Tensor) -> Tensor:
            view = tensor.permute(order)
            result = view.contiguous()
            if result is not view and tensor is not tensors[1]:
                self.afterwards.append(functools.partial(view.copy_, result))
            return result

        return tuple(None if tensor is None else contiguous(tensor) for tensor in tensors)

    def run(self, step: Callable[..., None], *settings: Any) -> None:
        for updates in self.by_device.values():
            step(updates, *settings)
        for finish in self.afterwards:
            finish()
        torch.autograd.graph.increment_version(self.parameters)


class FusedOptimizer(torch.optim.Optimizer):
    # `GradScaler` then leaves gradients scaled, as float16 ones must stay, and sets `grad_scale` and `found_inf`.
    _step_supports_amp_scaling = True

    def __init__(self, params: Parameters, defaults: Group, set_grad_none: bool | None, **settings: Any) -> None:
        """`settings` become attributes, and are not for each group to change."""
        self._settings = {"set_grad_none": set_grad_none, **settings}
        vars(self).update(self._settings)
        super().__init__(params, defaults)

    set_grad_none: bool | None

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in self._settings}
        return super().__getstate__() | settings | {"_settings": settings}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """By default it follows `set_grad_none`, and else sets gradients to None."""
        super().zero_grad(self._drops_gradients(set_to_none))

    def _drops_gradients(self, set_to_none: bool | None) -> bool:
        if None not in (set_to_none, self.set_grad_none) and set_to_none != self.set_grad_none:
            raise ArgumentError(f"zero_grad: set_to_none is {set_to_none}, but set_grad_none was {self.set_grad_none}")
        return next(bool(choice) for choice in (set_to_none, self.set_grad_none, True) if choice is not None)

    @_disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None, **unsupported: Any) -> Any:
        """Updates each parameter that has a gradient, and returns what `closure` does.

        Transformer Engine's `grad_scaler` argument is refused: call `scaler.step(optimizer)`.
        """
        for name, value in unsupported.items():
            if name != "grad_scaler" or value is not None:
                raise ArgumentError(f"step: {name} is not supported; for a GradScaler, call scaler.step(optimizer)")
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if getattr(self, "found_inf", None):
            return loss
        scale = getattr(self, "grad_scale", None)
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group, 1.0 if scale is None else 1 / float(scale))
        return loss

    def _step_group(self, group: Group, gradient_scale: float) -> None:
        raise NotImplementedError

    def _state_dtype(self, parameter: Tensor, name: str) -> torch.dtype:
        return parameter.dtype

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keeps each state in its own dtype, where PyTorch would round it to the parameter's."""
        # Version 1 has no such key, which `torch.distributed.checkpoint` would miss in older files.
        if (version := state_dict.get("version", 1)) != 1:
            raise ArgumentError(f"load_state_dict: the state has version {version!r}, expected 1")
        states: dict[Tensor, dict[str, Any]] = {}

        def take_states(_: object, loaded: dict[str, Any]) -> dict[str, Any]:
            numbers = [number for group in loaded["param_groups"] for number in group["params"]]
            parameters = [parameter for group in self.param_groups for parameter in group["params"]]
            if len(numbers) == len(parameters):  # or else PyTorch refuses it
                for number, parameter in zip(numbers, parameters, strict=True):
                    if saved := loaded["state"].get(number):
                        states[parameter] = self._loaded_state(parameter, saved)
            return loaded | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _loaded_state(self, parameter: Tensor, saved: dict[str, Any]) -> dict[str, Any]:
        state = {}
        for name, value in saved.items():
            if not isinstance(value, Tensor) or value.shape != parameter.shape:
                raise ShapeError(
                    f"load_state_dict: {name} is not a tensor of its parameter's shape, {list(parameter.shape)}"
                )
            state[name] = torch.zeros_like(parameter, dtype=self._state_dtype(parameter, name)).copy_(value)
        return state
