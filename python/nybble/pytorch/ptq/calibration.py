"""Shows each layer its real inputs.

All of the calibration data goes through the model as one batch, and a layer is quantized when the pass reaches it.
So the model runs once, whatever its architecture, and one layer's statistics exist at a time.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nybble import ops
from nybble._matmul import matmul
from nybble.errors import ArgumentError, ArgumentTypeError
from nybble.pytorch.models.experts import EvenExperts, RoutedExperts
from nybble.pytorch.models.packed import PackedProducts, has_experts, kind_of, matrices
from nybble.pytorch.ptq.gptq import Feedback, error_feedback

Tensor = torch.Tensor
Batch = Tensor | Sequence[Tensor] | Mapping[str, Any]


class Inputs:
    """The rows that one matrix multiplied. Each statistic is taken when it is first asked for."""

    def __init__(self, x: Tensor) -> None:
        self.source = x
        self.rows = x.reshape(-1, x.shape[-1])
        self.amax = float(ops.amax(self.rows))
        if not math.isfinite(self.amax):
            raise ArgumentError("calibration gave it an input that is not finite")

    @functools.cached_property
    def importance(self) -> Tensor:
        """The floor keeps a column that was silent in calibration from counting for nothing."""
        unit = self.amax or 1.0
        squares = torch.stack([(rows.float() / unit).square_().sum(0) for rows in self.rows.split(1024)]).sum(0)
        return squares + 0.01 * (squares.mean().item() or 1.0)

    @functools.cached_property
    def feedback(self) -> Feedback:
        return error_feedback(matmul(self.rows.T, self.rows, out_dtype="float32"))


Seen = dict[str, list[Inputs | None]]
"""By the name of a layer's weight, and then by expert. None stands for one that got no token."""


class _Probe:
    """Stands for a layer in the forward pass that a packed one uses, and keeps what each product is given."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.seen: Seen = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def _project(self, name: str, x: Tensor, m_splits: Tensor, is_transposed: bool) -> Any:
        return self._product(name, x, self._layer._parameters.get(name + "_bias"), m_splits)

    def _product(self, name: str, x: Tensor, bias: Tensor | None, m_splits: Tensor | None = None) -> Any:
        runs = [x] if m_splits is None else x.split(m_splits.tolist())
        self.seen[name] = [Inputs(rows) if rows.numel() else None for rows in runs]
        weight = matrices(self._layer)[name]
        if m_splits is None:
            return nn.functional.linear(x, weight, bias)
        return matmul(x, weight, bias=bias, group_sizes=m_splits, transpose_b=True)


class Observer:
    """Siblings such as q, k and v read one tensor, and so share its statistics."""

    def __init__(self) -> None:
        self._last: Inputs | None = None

    def inputs_of(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Seen:
        probe: Any = _Probe(layer)
        if kind_of(layer) is PackedProducts:
            vars(layer)["_linear"] = functools.partial(PackedProducts._linear, probe)
            try:
                layer.forward(*args, **kwargs)
            finally:
                del vars(layer)["_linear"]
            return probe.seen  # type: ignore[no-any-return]
        if has_experts(layer):
            forward: Any = RoutedExperts._routed if hasattr(layer, "has_gate") else EvenExperts._routed
            forward(probe, *args, **kwargs)
            return probe.seen  # type: ignore[no-any-return]
        x = args[0] if args else next(iter(kwargs.values()))
        if self._last is None or self._last.source is not x:
            self._last = Inputs(x)
        return {"weight": [self._last if x.numel() else None]}


def as_arguments(batch: Batch, device: torch.device) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    """The arguments of the model's one call."""
    if isinstance(batch, Mapping):
        return (), {name: x.to(device) if isinstance(x, Tensor) else x for name, x in batch.items()}
    parts = [batch] if isinstance(batch, Tensor) else batch
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Tensor) for part in parts):
        raise ArgumentTypeError(
            f"calibration is a {type(batch).__name__}, expected a tensor, a list of tensors or a dict of the model's "
            "keyword arguments. nybble.checkpoint.text.read_tokens makes one from a text file"
        )
    if len({part.shape[1:] for part in parts}) != 1 or not any(part.ndim and part.numel() for part in parts):
        shapes = [list(part.shape) for part in parts[:4]]
        raise ArgumentError(f"calibration has shapes {shapes}, expected data that differ only in their first size")
    return (torch.cat(list(parts)).to(device),), {}


def run_with_hooks(
    model: nn.Module, layers: Collection[str], batch: Batch, device: torch.device, hook: Callable[..., Any]
) -> None:
    """Calls `hook(name, layer, args, kwargs, output)` after each of `layers`, in evaluation mode."""
    args, kwargs = as_arguments(batch, device)
    modules = {name: model.get_submodule(name) for name in layers}
    entry: Any = model
    if hasattr(getattr(model, "config", None), "use_cache"):
        kwargs = {"use_cache": False} | kwargs
    body = getattr(model, "base_model", None)
    if isinstance(body, nn.Module) and set(modules.values()) <= set(body.modules()):
        entry = body  # the logits of every token would be the largest tensor of all
        kwargs.pop("labels", None)
    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name, module in modules.items():
            undo.enter_context(module.register_forward_hook(functools.partial(hook, name), with_kwargs=True))
        entry(*args, **kwargs)
