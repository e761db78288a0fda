"""Takes a model's chosen layers through quantization, whether its weights are in memory or in a file."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from nybble import ops
from nybble.errors import NybbleError
from nybble.fitting import has_tensor_scale
from nybble.pytorch.models.packed import has_experts, matrices, pack
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.pytorch.module.base import LinearBase
from nybble.pytorch.ptq.calibration import Batch, Observer, Seen, run_with_hooks
from nybble.pytorch.ptq.choice import Choice, fused_groups
from nybble.pytorch.ptq.layer import LayerQuantizer, Matrices

Done = Callable[[str, dict[str, PackedWeight]], object]


def own_matrices(layer: nn.Module) -> Matrices:
    return {name: [x] if x.ndim == 2 else x.unbind() for name, x in matrices(layer).items()}


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    """Puts the layer's name on nybble's errors."""
    try:
        yield
    except NybbleError as error:
        raise type(error)(f"{layer or 'the model'}: {error}") from None


class ModelQuantizer:
    """Hands each layer's packed weights to `done`.

    Args:
        read: Gives the matrices of a layer that holds none of its own.
    """

    def __init__(
        self, model: nn.Module, choices: Mapping[str, Choice], done: Done, read: Callable[[str], Matrices] | None = None
    ) -> None:
        self._model, self._done, self._read = model, done, read
        self._pending = dict(choices)
        refitted = [name for name, choice in choices.items() if not choice.as_trained]
        self._groups = fused_groups(name for name in refitted if not isinstance(model.get_submodule(name), LinearBase))
        self._ready: dict[str, tuple[Matrices, float]] = {}
        self._unreached: list[str] = []
        self._observer = Observer()

    def run(self) -> None:
        """Without calibration."""
        for name in list(self._pending):
            self._quantize(name, None, gptq=False)

    def run_calibrated(self, batch: Batch, device: torch.device, gptq: bool) -> None:
        """Packs each layer that the data reaches. Under GPTQ, later layers see what the packed ones compute."""

        def visit(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
            if name not in self._pending:
                return output
            with naming(name):
                seen = self._observer.inputs_of(layer, args, kwargs)
            for experts in list(seen.values())[:1]:
                suffixes = [f".{expert}" for expert in range(len(experts))] if has_experts(layer) else [""]
                self._unreached += [
                    name + suffix for suffix, inputs in zip(suffixes, experts, strict=True) if not inputs
                ]
            weights = self._quantize(name, seen, gptq)
            if matrices(layer):  # `done` may have packed it
                pack(layer, **weights)
            return layer.forward(*args, **kwargs) if gptq else output

        embeddings = [name for name in self._pending if isinstance(self._model.get_submodule(name), nn.Embedding)]
        run_with_hooks(self._model, [name for name in self._pending if name not in embeddings], batch, device, visit)
        for name in embeddings:  # their inputs say nothing of their columns
            self._quantize(name, None, gptq=False)
        for name in list(self._pending):
            self._unreached.append(name)
            self._quantize(name, {}, gptq=False)
        if self._unreached:
            warnings.warn(
                f"calibration never reached {', '.join(self._unreached)}. Their weights are quantized without it. "
                "Where inputs need a scale, an expert takes its layer's largest, and any other layer leaves them as is",
                stacklevel=3,
            )

    def _matrices(self, name: str) -> Matrices:
        own = own_matrices(self._model.get_submodule(name))
        return self._read(name) if self._read and next(iter(own.values()))[0].is_meta else own

    def _take(self, name: str) -> tuple[Matrices, float]:
        """The layer's matrices and shared amax. Siblings wait in `_ready`, so that each is read once."""
        if name not in self._ready:
            scheme = self._pending[name].weights
            siblings = self._groups.get(name, [name]) if has_tensor_scale(scheme) else [name]
            group = {other: self._matrices(other) for other in siblings if self._scheme_of(other) == scheme}
            amaxes = [float(ops.amax(each["weight"][0])) for each in group.values() if len(group) > 1]
            shared = max(filter(math.isfinite, amaxes), default=0.0)
            self._ready |= {other: (each, shared) for other, each in group.items()}
        return self._ready.pop(name)

    def _scheme_of(self, name: str) -> object:
        return self._pending[name].weights if name in self._pending else None

    def _quantize(self, name: str, seen: Seen | None, gptq: bool) -> dict[str, PackedWeight]:
        stacks, shared_amax = self._take(name)
        quantizer = LayerQuantizer(self._model.get_submodule(name), self._pending.pop(name), gptq, shared_amax)
        with naming(name):
            weights = quantizer.weights(stacks, seen)
        self._done(name, weights)
        return weights
