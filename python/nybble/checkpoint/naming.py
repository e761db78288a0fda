"""From the name of a weight in a file to its place in a transformers model, where experts are stacked."""

from __future__ import annotations

import dataclasses
import re
from typing import Any

from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from nybble.errors import CheckpointError
from nybble.pytorch.models.packed import HALVES, matrices, split_gate, why_not_packable

PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)")


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a stored weight goes.

    Attributes:
        weight: Its name for `te.pack`.
        expert: Which matrix of that stack it is, or None if it is the whole weight.
        shape: Of the whole weight, with outputs before inputs.
        is_transposed: Whether the model's own parameter has the inputs first.
    """

    module: str
    weight: str
    expert: int | None
    shape: tuple[int, ...]
    is_transposed: bool


class Names:
    """For a model that is not packed yet. It follows transformers' own renamings."""

    def __init__(self, model: Any) -> None:
        transforms = get_model_conversion_mapping(model)
        self._renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._prefix: str = model.base_model_prefix
        self._ignored: list[str] = list(model._keys_to_ignore_on_load_unexpected or ())
        self.modules: dict[str, nn.Module] = dict(model.named_modules(remove_duplicate=False))

    def renamed(self, tensor: str) -> str:
        return rename_source_key(tensor, self._renamings, [])[0]

    def key_of(self, tensor: str, state: dict[str, Any]) -> tuple[str, bool]:
        """Its key in the model's `state`, and whether transformers rearranges it on the way there."""
        key, converter = rename_source_key(tensor, self._renamings, self._converters, self._prefix, state)
        return key, converter is not None

    def is_unwanted(self, tensor: str) -> bool:
        """Whether the model's class says that files may hold it to no purpose, like a draft head."""
        return any(re.search(pattern, name) for pattern in self._ignored for name in (tensor, self.renamed(tensor)))

    def _module(self, name: str) -> str | None:
        candidates = (name, f"{self._prefix}.{name}", name.removeprefix(f"{self._prefix}."))
        return next((name for name in candidates if name in self.modules), None)

    def place(self, tensor: str, stem: str, is_stack: bool) -> Place | None:
        """For the codes in `tensor`. None if the model has no such module."""
        key = stem if is_stack else f"{stem}.weight"
        holder, _, weight = self.renamed(key).rpartition(".")
        module, expert = self._module(holder) or self._module(key.rpartition(".")[0]), None
        if module is None and (parts := EXPERT.fullmatch(holder)) and weight == "weight":
            module, expert, weight = self._module(parts[1]), int(parts[2]), PROJECTIONS.get(parts[3], parts[3])
            if module is not None and "down_proj" not in self.modules[module]._parameters:
                module = expert = None
        if expert is None and rename_source_key(key, self._renamings, self._converters)[1] is not None:
            raise CheckpointError(f"{tensor}: transformers rearranges this weight, which nybble cannot do to codes")
        if module is None:
            return None
        layer = self.modules[module]
        if reason := why_not_packable(layer):
            raise CheckpointError(f"{tensor} is quantized, but nybble cannot pack {module}: {reason}")
        views = matrices(layer)
        if "gate_up_proj" in views:
            views |= zip(HALVES, split_gate(layer, views["gate_up_proj"]), strict=True)
        if weight not in views or (expert is not None and expert >= len(views[weight])):
            return None
        return Place(module, weight, expert, tuple(views[weight].shape), views[weight].stride(-1) != 1)
