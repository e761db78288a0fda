"""Layers whose weights are frozen and exist only as codes and scales.

    for name, matrix in matrices(layer).items():          # "weight", or "gate_up_proj" and "down_proj"
        packed[name] = PackedWeight(nybble.quantize(matrix, "nvfp4"))
    pack(layer, **packed)                                 # in place; packed_weights(layer) gives them back

As under `te.convert`, a layer becomes a subclass of its own class, so peft and transformers still know it.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from nybble._arguments import check_type, dtype_name
from nybble.errors import ArgumentError, ShapeError
from nybble.pytorch.functional.activations import Nonlinearity, activate
from nybble.pytorch.functional.function import Norm
from nybble.pytorch.functional.normalize import normalize
from nybble.pytorch.models.converted import (
    Converted,
    ConvertedConv1D,
    ConvertedExperts,
    ConvertedLinear,
    ConvertedLlama4Experts,
    ConvertedRouter,
)
from nybble.pytorch.models.experts import EvenExperts, RoutedExperts
from nybble.pytorch.models.layer_kinds import mixin_for
from nybble.pytorch.models.mixins import Mixin, mix_in
from nybble.pytorch.models.packed_product import Description, described, product
from nybble.pytorch.models.packed_saving import watch_saving
from nybble.pytorch.models.packed_stand_ins import Operand, StandIn
from nybble.pytorch.models.packed_weight import PARTS, PackedWeight
from nybble.pytorch.module.base import LinearBase, results
from nybble.pytorch.module.grouped_linear import GroupedLinear
from nybble.pytorch.module.linear import Linear
from nybble.pytorch.runtime.state_dict import QuantizingModule
from nybble.schemes import Scheme
from nybble.tensor import QuantizedTensor, with_parts_apart

Tensor = torch.Tensor
ModuleT = TypeVar("ModuleT", bound=nn.Module)

HALVES = ("gate_proj", "up_proj")
_ROUTER_CLASS = re.compile(r"(Router|Gate|Gating)$")


class Packed(Mixin):
    """A packed layer. Its weight `w` is the buffers `w_codes`, `w_scales`, `w_global_scale`, `w_input_scale`."""

    class_prefix = "Packed"
    _packed: dict[str, tuple[str, tuple[str, ...]]]  # by weight: the key of its description, and its buffers' names

    def _product(self, name: str, x: Tensor, bias: Tensor | None, m_splits: Tensor | None = None) -> Tensor:
        key, names = self._packed[name]
        buffers = self._buffers
        return product(x, [buffers[part] for part in names], bias, m_splits, key)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = {id(x) for _, names in self._packed.values() for x in map(self._buffers.get, names)}

        def keeping_scales(x: Tensor) -> Tensor:
            if id(x) in scales and x.dtype == torch.float32:
                return fn(x.view(torch.int32)).view(torch.float32)  # `.to(dtype)` leaves integers alone
            return fn(x)

        for stand_in in vars(self).values():
            if isinstance(stand_in, StandIn):
                stand_in.dtype = fn(torch.empty(0, dtype=stand_in.dtype, device=stand_in.device)).dtype
        return super()._apply(keeping_scales, recurse)  # type: ignore[no-untyped-call]

    def _meanings(self) -> dict[str, str]:
        """What the buffers do not tell by their names and shapes."""
        return {name: described(key).meaning() for name, (key, _) in self._packed.items()}

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]]["packed"] = self._meanings()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, metadata: Any, *args: Any) -> None:
        if metadata.get("packed", own := self._meanings()) != own:
            args[-1].append(f"{prefix[:-1] or 'the layer'} was saved as {metadata['packed']}, but holds {own}")
        else:
            super()._load_from_state_dict(state_dict, prefix, metadata, *args)

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}={weight.values}" for name, weight in packed_weights(self).items())
        return f"{type(self).__name__}({weights})"


class PackedLinear(Packed):
    """An `nn.Linear` or a `Conv1D`."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self._product("weight", input, self.bias)


class PackedEmbedding(Packed):
    """It keeps its own forward, which may scale or offset the lookup."""


class PackedRouter(Packed):
    """It keeps its own forward, which differs from model to model."""


class PackedProducts(Packed):
    """One of nybble's layers. Its norm and activation run on their own, and no recipe changes it."""

    def _linear(
        self,
        prefix: str,
        x: Tensor,
        weight: Any,
        bias: Tensor | None,
        is_first_microbatch: bool | None,
        norm: Norm | None = None,
        activation: Nonlinearity | None = None,
        m_splits: Sequence[int] | Tensor | None = None,
    ) -> Tensor:
        x = x if norm is None else normalize(x, *norm)
        if m_splits is None:
            y = self._product(prefix + "weight", x, bias)
        else:
            counts = m_splits if isinstance(m_splits, Tensor) else torch.tensor(m_splits, device="cpu")
            y = self._product("weight", x.flatten(0, -2), bias, counts).unflatten(0, x.shape[:-1])
        return y if activation is None else activate(y, activation)


class PackedOwnLinear(Packed):
    """A `te.Linear`, whose forward does not go through `_linear`."""

    def forward(
        self: Any,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        _, bias = self._weight_and_bias(fp8_output, fp8_grad)
        y = self._product("weight", inp, bias if bias.numel() and not self.return_bias else None)
        return results(y, bias if self.return_bias else None)


class _PackedStacks(Packed):
    def _project(self, name: str, x: Tensor, m_splits: Tensor, is_transposed: bool) -> Tensor:
        bias = getattr(self, name + "_bias", None)
        if name in self._packed:
            return self._product(name, x, bias, m_splits)
        biases = (None, None) if bias is None else split_gate(self, bias)
        halves = [self._product(half, x, own, m_splits) for half, own in zip(HALVES, biases, strict=True)]
        return join_gate(self, *halves)


class PackedExperts(_PackedStacks, RoutedExperts):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._routed(*args, **kwargs)


class PackedLlama4Experts(_PackedStacks, EvenExperts):
    def forward(self, hidden_states: Tensor) -> Tensor:
        return self._routed(hidden_states)


def split_gate(experts: nn.Module, x: Tensor) -> tuple[Tensor, ...]:
    """The gate and up halves of dimension 1, which some models interleave."""
    return x.chunk(2, dim=1) if getattr(experts, "is_concatenated", True) else (x[:, ::2], x[:, 1::2])


def join_gate(experts: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    """Undoes `split_gate`."""
    return torch.stack([gate, up], dim=1 if getattr(experts, "is_concatenated", True) else 2).flatten(1, 2)


_MIXINS: dict[object, type[Packed]] = {
    ConvertedLinear: PackedLinear,
    ConvertedConv1D: PackedLinear,
    ConvertedExperts: PackedExperts,
    ConvertedLlama4Experts: PackedLlama4Experts,
    ConvertedRouter: PackedRouter,
}


def _own_kind(layer: LinearBase) -> type[Packed] | str:
    if layer.tp_size > 1:
        return "the layer is shared among ranks"
    if any(type(x) is not nn.Parameter for x in layer.parameters(recurse=False)):
        return "the layer's weights are sharded, or stored quantized already"
    if not isinstance(layer, Linear):
        return PackedProducts
    return PackedOwnLinear if type(layer).forward is Linear.forward else "the layer has a forward of its own"


def _is_router(module: nn.Module) -> bool:
    """Whether it is named as one, and multiplies by `F.linear`."""
    forward = getattr(type(module).forward, "__code__", None)
    return (
        bool(_ROUTER_CLASS.search(type(module).__name__))
        and getattr(module._parameters.get("weight"), "ndim", 0) == 2
        and (isinstance(module, nn.Linear) or "linear" in getattr(forward, "co_names", ()))
    )


def kind_of(module: nn.Module) -> type[Packed] | str:
    """The class that packs the module, or else why none can."""
    if isinstance(module, Packed):
        return "the layer is packed already"
    if parametrize.is_parametrized(module):
        return "the layer is parametrized"
    if isinstance(module, Converted):
        return _MIXINS[module.mixin]
    if isinstance(module, LinearBase):
        return _own_kind(module)
    if isinstance(module, QuantizingModule):
        return "an operation of te.ops, which te.quantized_model_init stores quantized"
    if isinstance(module, nn.Embedding):
        return PackedEmbedding if module.max_norm is None else "max_norm makes the embedding change its weight"
    kind = mixin_for(module, None)
    if isinstance(kind, str):
        return PackedRouter if _is_router(module) else kind
    return _MIXINS[kind]


def why_not_packable(module: nn.Module) -> str | None:
    """None if `pack` takes the module."""
    kind = kind_of(module)
    return kind if isinstance(kind, str) else None


def has_experts(module: nn.Module) -> bool:
    """Whether the weights of a layer that `pack` takes are stacks."""
    return isinstance(module, GroupedLinear) or kind_of(module) in (PackedExperts, PackedLlama4Experts)


def _parameter_names(module: nn.Module) -> dict[str, Sequence[str]]:
    """By the name of each weight that `pack` takes: the parameters that hold it."""
    if isinstance(module, LinearBase):
        states = module._nybble_states.items()
        return {prefix + "weight": state.parameters[1] for prefix, state in states if state.parameters}
    names = ("gate_up_proj", "up_proj", "down_proj") if has_experts(module) else ("weight",)
    return {name: [name] for name in names if module._parameters.get(name) is not None}


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """The weights that `pack` replaces, as [outputs, inputs] or [experts, outputs, inputs].

    Each is a view of a parameter, or a copy where several hold it.
    """
    kind = kind_of(module)
    if isinstance(kind, str):
        return {}
    is_conv1d = kind is PackedLinear and not isinstance(module, nn.Linear)
    is_transposed = is_conv1d or kind is PackedLlama4Experts or getattr(module, "is_transposed", False)
    found = {}
    for weight, names in _parameter_names(module).items():
        parts = [getattr(module, name).detach() for name in names]
        if isinstance(module, GroupedLinear) and not module.single_grouped_weight:
            parts = [x[None] for x in parts]
        x = parts[0] if len(parts) == 1 else torch.cat(parts)
        found[weight] = x.mT if is_transposed else x
    return found


def _check_fit(module: nn.Module, weights: dict[str, PackedWeight]) -> None:
    expected = matrices(module)
    if "gate_up_proj" in expected and "gate_up_proj" not in weights:
        expected |= zip(HALVES, split_gate(module, expected.pop("gate_up_proj")), strict=True)
    if weights.keys() != expected.keys():
        raise ArgumentError(f"pack: got the weights {sorted(weights)}, expected {sorted(expected)}")
    for name, weight in weights.items():
        if weight.values.shape != expected[name].shape:
            shapes = list(weight.values.shape), list(expected[name].shape)
            raise ShapeError(f"pack: {name} has shape {shapes[0]}, expected {shapes[1]}")


def pack(module: ModuleT, **weights: PackedWeight | QuantizedTensor) -> ModuleT:
    """Replaces the weights of one layer by codes and scales, in place, and returns the layer.

    They are copied only if they are views of one buffer, as on a GPU. The weights are then frozen, but gradients
    reach the input and the bias.

    Args:
        module: An `nn.Linear` or `nn.Embedding`, one of nybble's linear layers, or Hugging Face's `Conv1D`, router or
            stacked experts. It may have been through `te.convert`.
        weights: `weight`, or for experts `gate_up_proj` (else `up_proj`) and `down_proj`. The halves of the former
            may come apart, as `gate_proj` and `up_proj`. Each has its outputs before its inputs. `te.LayerNormMLP`
            has `fc1_weight` and `fc2_weight`; split parameters and those of `te.GroupedLinear` are one `weight`.
    """
    check_type("module", module, nn.Module)
    kind = kind_of(module)
    if isinstance(kind, str):
        raise ArgumentError(f"pack: cannot pack a {type(module).__name__}: {kind}")
    given = {name: w if isinstance(w, PackedWeight) else PackedWeight(w) for name, w in weights.items()}
    _check_fit(module, given)
    if kind is PackedEmbedding and given["weight"].activations is not None:
        raise ArgumentError("pack: the weight has activations, but an embedding's input is not rounded")

    stand_in = Operand if kind in (PackedEmbedding, PackedRouter) else StandIn
    for matrix, names in _parameter_names(module).items():
        codes = f"{matrix if matrix in given else HALVES[0]}_codes"
        for name in names:
            setattr(module, name, stand_in(module._parameters.pop(name), module._buffers, codes))  # type: ignore[arg-type]
    if isinstance(module, LinearBase):
        module._nybble_states.clear()
    else:
        vars(module).pop("_nybble_states", None)
    vars(module)["_packed"] = layout = {}
    for name, weight in given.items():
        q = weight.values
        about = Description(q.scheme, tuple(q.shape), q.global_form, weight.activations, weight.input_form)
        layout[name] = about.key(), tuple(f"{name}_{part}" for part in PARTS)
        for part, tensor in dataclasses.replace(weight, values=with_parts_apart(q)).parts().items():
            module.register_buffer(f"{name}_{part}", tensor)
    if stand_in is Operand:
        vars(module)["weight"].key = layout["weight"][0]
    mix_in(module, kind)
    watch_saving(Packed)
    return module


def packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    """The weights of one layer as `pack` took them, sharing its memory. Empty unless the layer is packed."""
    check_type("module", module, nn.Module)
    if not isinstance(module, Packed):
        return {}
    dtype = dtype_name("dtype", next(x.dtype for x in vars(module).values() if isinstance(x, StandIn)))
    found = {}
    for name, (key, names) in module._packed.items():
        about = described(key)
        *parts, input_scale = (getattr(module, part) for part in names)
        values = dataclasses.replace(about.wrap(*parts), dtype=dtype)
        found[name] = PackedWeight(values, about.activations, input_scale, about.input_form)
    return found


def round_inputs(model: nn.Module, scheme: Scheme) -> None:
    """Makes every packed product of a model round its input to `scheme`, in place of what it did."""
    layers = [each for each in model.modules() if isinstance(each, Packed) and not isinstance(each, PackedEmbedding)]
    if not layers:
        raise ArgumentError(f"activations is {scheme}, but only packed layers round their inputs, and there are none")
    for layer in layers:
        for name, (key, names) in layer._packed.items():
            about = dataclasses.replace(described(key), activations=scheme, input_form="multiplier")
            layer._packed[name] = about.key(), names
            setattr(layer, f"{name}_input_scale", None)
        if isinstance(layer, PackedRouter):
            vars(layer)["weight"].key = layer._packed["weight"][0]


def untie(model: Any) -> None:
    """Tells a Hugging Face model that its packed layers share their weights with no others."""
    packed = {f"{name}.weight" for name, layer in model.named_modules() if isinstance(layer, Packed)}
    for pair in list(model.all_tied_weights_keys.items()):
        if not packed.isdisjoint(pair):
            del model.all_tied_weights_keys[pair[0]]
            model.config.tie_word_embeddings = False
