"""Which layers of a model are quantized, and how: every argument is checked here, before any layer changes."""

from __future__ import annotations

import dataclasses
import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from nybble import schemes
from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.fitting import has_tensor_scale, search_helps
from nybble.pytorch.models.layer_kinds import Patterns, matching, sensitive_layers
from nybble.pytorch.models.packed import Packed, PackedRouter, kind_of, packed_weights, why_not_packable
from nybble.pytorch.runtime.state_dict import QuantizingModule
from nybble.recipe import Recipe
from nybble.schemes import Scheme

Weights = str | Scheme | Recipe | None
Activations = bool | str | Scheme | None

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("q_a_proj", "kv_a_proj_with_mqa"))
"""Siblings that vLLM concatenates. They need one scheme, and one global scale."""

_OWNER = "quantize_weights"


@dataclasses.dataclass(frozen=True)
class Choice:
    """What is done to one layer.

    Attributes:
        as_trained: The codes and scales are those of `nybble.quantize`, with nothing shared or rounded.
        is_delayed: The scales are those that the layer reached under delayed scaling.
    """

    weights: Scheme
    activations: Scheme | None
    search: bool
    as_trained: bool
    is_delayed: bool = False

    @property
    def takes_input_scale(self) -> bool:
        return self.activations is not None and has_tensor_scale(self.activations) and not self.is_delayed


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `te.quantize_weights` that do not depend on data."""

    scheme: Weights | Mapping[str, Weights]
    activations: Activations | Mapping[str, Activations] = False
    include: Patterns = ()
    exclude: Patterns = ()
    search: bool | None = None
    gptq: bool = False
    as_trained: bool | None = None

    def __post_init__(self) -> None:
        check_type("scheme", self.scheme, (str, Scheme, Recipe, Mapping))
        check_type("gptq", self.gptq, bool)
        for name in ("search", "as_trained"):
            check_type(name, getattr(self, name), (bool, type(None)))
        for value in _table(self.scheme).values():
            if value is not None and not isinstance(value, Recipe):
                _plain_scheme("scheme", value)
        for inputs in _table(self.activations).values():
            if inputs is not None and not isinstance(inputs, bool):
                _plain_scheme("activations", inputs)

    def choices(self, model: nn.Module, is_calibrated: bool) -> dict[str, Choice]:
        """By module name, in the model's order."""
        sensitive = _skipped(model)
        included = matching("include", self.include, model, _OWNER)
        excluded = matching("exclude", self.exclude, model, _OWNER)
        weights = _assigned("scheme", self.scheme, model)
        inputs = _assigned("activations", self.activations, model)
        chosen = {}
        for name, module in model.named_modules():
            pattern, wanted = weights.get(module, ("", None))
            if module in included and module in sensitive and module not in weights and _own_matrices(module):
                raise ArgumentError(f"{_OWNER}: include has {name}, but no pattern of scheme covers it")
            if wanted is None or module in excluded:
                continue
            is_named = _names_itself(pattern, name)
            reason = None if isinstance(module, Packed) else why_not_packable(module)
            if reason is None and (module not in sensitive or module in included or is_named):
                choice = self._choice(module, wanted, inputs.get(module, ("", None))[1])
                if isinstance(module, Packed):
                    _check_packed_alike(name, module, choice)
                else:
                    chosen[name] = choice
            elif reason and (is_named or (module in included and module in sensitive)) and _own_matrices(module):
                raise ArgumentError(f"{_OWNER}: a pattern names {name}, which cannot be packed: {reason}")
        self._check_use(chosen.values(), is_calibrated)
        return chosen

    def _choice(self, module: nn.Module, wanted: str | Scheme | Recipe, inputs: Activations) -> Choice:
        recipe = wanted if isinstance(wanted, Recipe) else None
        refines = bool(self.search or self.gptq)
        as_trained = self.as_trained
        if as_trained is None:
            as_trained = recipe is not None or (isinstance(module, QuantizingModule) and not refines)
        if as_trained and refines:
            raise ArgumentError(f"{_OWNER}: search and gptq change the codes of training, so need as_trained=False")
        weights = _plain_scheme("scheme", wanted.schemes()["weight"][0] if isinstance(wanted, Recipe) else wanted)
        if isinstance(module, nn.Embedding):
            inputs = None
        elif inputs is True:
            inputs = recipe.schemes()["input"][0] if recipe else _partner(weights)
        search = search_helps(weights) if self.search is None else self.search and weights.scale_format != "float32"
        return Choice(
            weights,
            _plain_scheme("activations", inputs) if inputs else None,
            search and not as_trained,
            as_trained,
            is_delayed=as_trained and recipe is not None and recipe.delayed(),
        )

    def _check_use(self, chosen: Collection[Choice], is_calibrated: bool) -> None:
        if self.gptq and not is_calibrated:
            raise ArgumentError(f"{_OWNER}: gptq needs calibration")
        if chosen and self.search and not any(choice.search for choice in chosen):
            raise ArgumentError(f"{_OWNER}: search needs a scheme with e8m0 or e4m3 scales")
        if chosen and is_calibrated and not (self.gptq or any(c.search or c.takes_input_scale for c in chosen)):
            raise ArgumentError(
                f"{_OWNER}: calibration has no use here. It serves gptq, search, and activations of nvfp4 or fp8"
            )


def _check_packed_alike(name: str, layer: Packed, choice: Choice) -> None:
    """Stacks and files spread some scales over rows, so only a block's length along them counts."""

    def kind(scheme: Scheme) -> tuple[object, ...]:
        return scheme.format, scheme.scale_format, isinstance(scheme.block, str) or scheme.block[1]

    for weight in packed_weights(layer).values():
        if kind(weight.values.scheme) != kind(choice.weights) or (choice.activations and not weight.activations):
            raise ArgumentError(
                f"{_OWNER}: {name or 'the layer'} is packed already in another way, as {weight.values}. "
                "Quantize the 16-bit original, or leave this layer out by pattern"
            )


def _skipped(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that stay unless they are named. Packing peft's adapters would freeze them."""
    adapters = {module: "an adapter" for name, module in model.named_modules() if ".lora_" in name}
    routers = {m: "a router" for m in model.modules() if isinstance(m, PackedRouter) or kind_of(m) is PackedRouter}
    embeddings = {module: "an embedding" for module in model.modules() if isinstance(module, nn.Embedding)}
    return sensitive_layers(model) | routers | embeddings | adapters


def _plain_scheme(argument: str, value: Any) -> Scheme:
    check_type(argument, value, (str, Scheme))
    scheme = schemes.scheme(value)
    if scheme.hadamard or scheme.rounding != "nearest":
        raise ArgumentError(f"{_OWNER}: {argument} has a Hadamard transform or stochastic rounding, expected neither")
    return scheme


def _partner(weights: Scheme) -> Scheme:
    """The activations that files pair with these weights."""
    block = weights.block if isinstance(weights.block, str) else (1, weights.block[1])
    if weights.scale_format == "float32":
        return weights.replace(block=block, rule="exact")
    if weights.scale_format == "e8m0":
        return weights.replace(block=block, rule="even" if weights.format == "e2m1" else weights.rule)
    return weights.replace(block=block, four_over_six="off", scale_max=0, global_scope="tensor")


def _table(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {"*": value}


def _assigned(argument: str, value: Any, model: nn.Module) -> dict[nn.Module, tuple[str, Any]]:
    """The pattern that decides each module, and its value: the one that spells out the most, or else the first."""
    covered = {pattern: matching(argument, [pattern], model, _OWNER) for pattern in _table(value)}
    found: dict[nn.Module, tuple[str, Any]] = {}
    for pattern in sorted(covered, key=lambda pattern: -len(re.sub(r"[*?]", "", pattern))):
        found = dict.fromkeys(covered[pattern], (pattern, _table(value)[pattern])) | found
    return found


def _names_itself(pattern: str, name: str) -> bool:
    """Whether the pattern needs the last part of the name. "*mlp*" covers a router, but does not name it."""
    return fnmatch.fnmatchcase(name, pattern) and not fnmatch.fnmatchcase(re.sub(r"[^.]*$", "\0", name), pattern)


def _own_matrices(module: nn.Module) -> list[str]:
    return [
        name
        for name, parameter in module.named_parameters(recurse=False)
        if (nn.parameter.is_lazy(parameter) or parameter.ndim >= 2) and not name.endswith("bias")
    ]


def left_out(model: nn.Module, chosen: Collection[str]) -> dict[str, str]:
    """Every matrix outside the chosen layers, by name, with the reason."""
    sensitive = _skipped(model)
    return {
        f"{prefix}.{name}".lstrip("."): sensitive.get(module) or why_not_packable(module) or "not chosen"
        for prefix, module in model.named_modules()
        if prefix not in chosen
        for name in _own_matrices(module)
    }


def fused_groups(names: Iterable[str]) -> dict[str, list[str]]:
    """For each name, the names that vLLM fuses with it, itself included."""
    groups: dict[object, list[str]] = {}
    for name in names:
        parent, _, own = name.rpartition(".")
        groups.setdefault((parent, next((group for group in FUSED if own in group), own)), []).append(name)
    return {name: group for group in groups.values() for name in group}
