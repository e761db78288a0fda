"""Quantizes the weights of one layer, a matrix at a time."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from nybble import ops
from nybble.errors import ArgumentError
from nybble.fitting import fit, has_tensor_scale, recode
from nybble.pytorch.models.packed import HALVES, has_experts, split_gate
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.pytorch.ptq.calibration import Inputs, Seen
from nybble.pytorch.ptq.choice import Choice
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor
Matrices = Mapping[str, Sequence[Tensor]]
"""By the name of a layer's weight, and then by expert, as [outputs, inputs]. A plain layer has one "weight"."""


def _scale_dtype(scheme: Scheme, like: object) -> object:
    """Readers hold float scales in the model's type."""
    return like if scheme.scale_format == "float32" else "float32"


def _stacked(parts: list[QuantizedTensor]) -> QuantizedTensor:
    """One scale for each expert is held as one for each row, since a stack's "tensor" is all of it."""
    first, scales = parts[0], torch.stack([q.scales for q in parts])
    scheme, global_scales = first.scheme, [q.stored_global for q in parts if q.stored_global is not None]
    if scheme.block == "tensor":
        scheme, scales = scheme.replace(block="row"), scales.expand(-1, first.shape[0], 1).contiguous()
    return dataclasses.replace(
        first,
        scheme=scheme,
        data=torch.stack([q.data for q in parts]),
        scales=scales,
        shape=(len(parts), *first.shape),
        stored_global=torch.stack(global_scales) if global_scales else None,
    )


@dataclasses.dataclass(frozen=True)
class LayerQuantizer:
    """`shared_amax` is that of the siblings that share the layer's global scale, or 0."""

    layer: nn.Module
    choice: Choice
    gptq: bool
    shared_amax: float

    def weights(self, matrices: Matrices, seen: Seen | None) -> dict[str, PackedWeight]:
        """The arguments of `te.pack`. `seen` is None without calibration, and empty if that missed the layer."""
        found, is_stack = {}, has_experts(self.layer)
        for name, stack in matrices.items():
            inputs = (seen or {}).get(name) or [None] * len(stack)
            # A copy takes an expert's statistics away with it, so that one Hessian exists at a time.
            own = map(copy.copy, inputs) if is_stack else inputs
            parts = [self._parts(name, expert, stack[expert], each) for expert, each in enumerate(own)]
            for part in parts[0]:
                values = _stacked([each[part] for each in parts]) if is_stack else parts[0][part]
                found[part] = self._with_inputs(name, values, None if seen is None else inputs)
        return found

    def _parts(self, name: str, expert: int, w: Tensor, inputs: Inputs | None) -> dict[str, QuantizedTensor]:
        scheme = self.choice.weights
        if self.choice.is_delayed:
            multiplier = self._delayed_multipliers(name)[expert, 1:2].to(w.device)
            return {name: ops.quantize(w, scheme, delayed=ops.DelayedScale(multiplier, torch.zeros_like(multiplier)))}
        if self.choice.as_trained:
            return {name: ops.quantize(w, scheme)}
        if name != "gate_up_proj" or isinstance(scheme.block, str) or scheme.block[0] == 1:
            return {name: self._fitted(w, inputs, self.shared_amax)}
        # A file holds the halves apart, so no square block may span both.
        joint = float(ops.amax(w).nan_to_num(0, 0)) if has_tensor_scale(scheme) else 0.0
        halves = split_gate(self.layer, w[None])
        return {half: self._fitted(x[0], inputs, joint) for half, x in zip(HALVES, halves, strict=True)}

    def _fitted(self, w: Tensor, inputs: Inputs | None, shared_amax: float) -> QuantizedTensor:
        scheme, search = self.choice.weights, self.choice.search
        importance = inputs.importance if inputs and search else None
        stored = _scale_dtype(scheme, w.dtype)
        q = fit(w, scheme, search=search, importance=importance, shared_amax=shared_amax, scale_dtype=stored)
        return recode(w, q, **inputs.feedback._asdict()) if inputs and self.gptq else q

    def _delayed_multipliers(self, name: str) -> Tensor:
        """[experts, 3]: of the input, the weight and the gradient."""
        prefix = name.removesuffix("weight") if name.endswith("weight") else name + "_"
        state: Any = getattr(self.layer, "_nybble_states", {}).get(prefix)
        if state is None or state.delayed is None:
            raise ArgumentError("it has no delayed scales. Train it under te.convert, or load its state_dict")
        return state.delayed.scale.view(-1, 3)  # type: ignore[no-any-return]

    def _with_inputs(self, name: str, values: QuantizedTensor, inputs: list[Inputs | None] | None) -> PackedWeight:
        scheme, shape = self.choice.activations, values.shape[:-2]
        if scheme is not None and self.choice.is_delayed and scheme.block == "tensor":
            scales = 1 / self._delayed_multipliers(name)[:, 0].to(values.data.device)
            return PackedWeight(values, scheme, scales.reshape(shape))
        if scheme is None or inputs is None or not self.choice.takes_input_scale:
            return PackedWeight(values, scheme)
        if not any(inputs):
            return PackedWeight(values)
        largest = max(each.amax for each in inputs if each) or 1.0
        amaxes = [values.data.new_tensor([[(each and each.amax) or largest]], dtype=torch.float32) for each in inputs]
        fitted = [fit(amax, scheme, search=False, scale_dtype=_scale_dtype(scheme, values.dtype)) for amax in amaxes]
        if scheme.block == "tensor":
            return PackedWeight(values, scheme, torch.stack([q.scales for q in fitted]).reshape(shape))
        multipliers: list[Any] = [q.global_scale for q in fitted]
        return PackedWeight(values, scheme, 1 / torch.stack(multipliers).reshape(shape), "divisor")
