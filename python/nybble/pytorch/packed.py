"""Layers whose weights are frozen and exist only as codes and scales.

    for name, matrix in matrices(layer).items():          # "weight", or "gate_up_proj" and "down_proj"
        packed[name] = PackedWeight(nybble.quantize(matrix, "nvfp4"))
    pack(layer, **packed)                                 # in place; packed_weights(layer) gives them back

As under `te.convert`, a layer becomes a subclass of its own class, so peft and transformers still know it.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from nybble._arguments import check_type, dtype_name
from nybble.errors import ArgumentError, NybbleError, ShapeError
from nybble.pytorch._packed_product import Description, described, product
from nybble.pytorch.conversion import _mixin
from nybble.pytorch.converted import (
    Converted,
    ConvertedConv1D,
    ConvertedExperts,
    ConvertedLinear,
    ConvertedLlama4Experts,
)
from nybble.pytorch.experts import EvenExperts, RoutedExperts
from nybble.pytorch.packed_weight import PARTS, PackedWeight
from nybble.tensor import QuantizedTensor

Tensor = torch.Tensor
ModuleT = TypeVar("ModuleT", bound=nn.Module)

HALVES = ("gate_proj", "up_proj")


class _NoValuesError(NybbleError, AttributeError):
    def __str__(self) -> str:
        return (
            "this weight is packed, so it cannot be changed or used as a tensor. Merging an adapter would round much "
            "of it away: keep the adapter apart, or merge it into the 16-bit model and quantize that. "
            "te.packed_weights(layer) gives the codes and scales"
        )


class _StandIn:
    """Is where the parameter was, for code that asks for its shape, type or device. It has no values."""

    requires_grad = False
    _is_hf_initialized = True

    def __init__(self, parameter: Tensor, buffers: dict[str, Any], codes: str) -> None:
        self.shape, self.ndim, self.dtype = parameter.shape, parameter.ndim, parameter.dtype
        self._buffers, self._codes = buffers, codes

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def device(self) -> torch.device:
        return self._buffers[self._codes].device  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> NoReturn:
        raise _NoValuesError

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _NoValuesError


class Packed(nn.Module):
    """A packed layer. Its weight `w` is the buffers `w_codes`, `w_scales`, `w_global_scale`, `w_input_scale`."""

    original_class: type[nn.Module]
    mixin: type[Packed]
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
            if isinstance(stand_in, _StandIn):
                stand_in.dtype = fn(torch.empty(0, dtype=stand_in.dtype, device=stand_in.device)).dtype
        return super()._apply(keeping_scales, recurse)  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_packed, (self.original_class, self.mixin), self.__getstate__()  # type: ignore[no-untyped-call]

    def __repr__(self) -> str:
        weights = ", ".join(f"{name}={weight.values}" for name, weight in packed_weights(self).items())
        return f"{type(self).__name__}({weights})"


class PackedLinear(Packed):
    """An `nn.Linear` or a `Conv1D`."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        return self._product("weight", input, self.bias)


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
}


@functools.cache
def _packed_class(original: type, mixin: type) -> type[Packed]:
    fields = {"original_class": original, "mixin": mixin, "__module__": __name__}
    return type(f"Packed{original.__name__}", (mixin, original), fields)


def _new_packed(original: type, mixin: type) -> Packed:
    return object.__new__(_packed_class(original, mixin))


def _kind(module: nn.Module) -> type[Converted] | str:
    """The class that `te.convert` has for the module, or else why it cannot be packed."""
    if isinstance(module, Packed):
        return "the layer is packed already"
    if parametrize.is_parametrized(module):
        return "the layer is parametrized"
    kind = module.mixin if isinstance(module, Converted) else _mixin(module, None)
    return kind if isinstance(kind, str) or kind in _MIXINS else "a router"


def why_not_packable(module: nn.Module) -> str | None:
    """None if `pack` takes the module."""
    kind = _kind(module)
    return kind if isinstance(kind, str) else None


def matrices(module: nn.Module) -> dict[str, Tensor]:
    """Views of the parameters that `pack` replaces, as [outputs, inputs] or [experts, outputs, inputs]."""
    kind = _kind(module)
    if isinstance(kind, str):
        return {}
    is_transposed = kind in (ConvertedConv1D, ConvertedLlama4Experts) or getattr(module, "is_transposed", False)
    names = ("weight",) if _MIXINS[kind] is PackedLinear else ("gate_up_proj", "up_proj", "down_proj")
    found = {name: x.detach() for name in names if (x := module._parameters.get(name)) is not None}
    return {name: x.mT if is_transposed else x for name, x in found.items()}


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
    """Replaces the weights of one layer by codes and scales, in place and with no copy, and returns the layer.

    The weights are then frozen, but gradients reach the input and the bias.

    Args:
        module: An `nn.Linear`, or Hugging Face's `Conv1D` or stacked experts. It may have been through `te.convert`.
        weights: `weight`, or for experts `gate_up_proj` (else `up_proj`) and `down_proj`. The halves of the former
            may come apart, as `gate_proj` and `up_proj`. Each has its outputs before its inputs.
    """
    check_type("module", module, nn.Module)
    kind = _kind(module)
    if isinstance(kind, str):
        raise ArgumentError(f"pack: cannot pack a {type(module).__name__}: {kind}")
    given = {name: w if isinstance(w, PackedWeight) else PackedWeight(w) for name, w in weights.items()}
    _check_fit(module, given)

    for name in matrices(module):
        codes = f"{name if name in given else HALVES[0]}_codes"
        setattr(module, name, _StandIn(module._parameters.pop(name), module._buffers, codes))  # type: ignore[arg-type]
    vars(module).pop("_nybble_states", None)
    vars(module)["_packed"] = layout = {}
    for name, weight in given.items():
        q = weight.values
        about = Description(q.scheme, q.shape, q.global_form, weight.activations, weight.input_form)
        layout[name] = about.key(), tuple(f"{name}_{part}" for part in PARTS)
        for part, tensor in weight.parts().items():
            module.register_buffer(f"{name}_{part}", tensor)
    original: type = module.original_class if isinstance(module, Converted) else type(module)
    mixin: type = _MIXINS[kind]
    module.__class__ = _packed_class(original, mixin)  # type: ignore[assignment]
    return module


def packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    """The weights of one layer as `pack` took them, sharing its memory. Empty unless the layer is packed."""
    check_type("module", module, nn.Module)
    if not isinstance(module, Packed):
        return {}
    dtype = dtype_name("dtype", next(x.dtype for x in vars(module).values() if isinstance(x, _StandIn)))
    found = {}
    for name, (key, names) in module._packed.items():
        about = described(key)
        *parts, input_scale = (getattr(module, part) for part in names)
        values = dataclasses.replace(about.wrap(*parts), dtype=dtype)
        found[name] = PackedWeight(values, about.activations, input_scale, about.input_form)
    return found
