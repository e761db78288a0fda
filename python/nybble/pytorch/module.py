"""The base of every layer that quantizes: it owns the layer's state, and puts that in the `state_dict`."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.errors import NybbleError
from nybble.pytorch.delayed import DelayedState
from nybble.pytorch.state import LayerState
from nybble.recipe import Recipe

_SCALING_KEYS = ("delayed_scaling.scale", "delayed_scaling.amax_history")


class QuantizingModule(torch.nn.Module):
    """Once a layer has trained under delayed scaling, its `state_dict` has two more plain tensors.

    They are `delayed_scaling.scale` [3] and `delayed_scaling.amax_history` [3, length]. Loading a `state_dict` that
    has the layer's parameters but not these restarts its scales.
    """

    _nybble_state: LayerState

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (delayed := self._nybble_state.delayed) is not None:
            for key, tensor in zip(_SCALING_KEYS, (delayed.scale, delayed.amax_history), strict=True):
                destination[prefix + key] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        _, _, missing_keys, _, errors = args
        state = self._nybble_state
        state.weight_cache.clear()
        # Transformer Engine keeps its scales here as a pickle, which could run any code.
        pickled = state_dict.pop(prefix + "_extra_state", None)
        if pickled is not None and not (isinstance(pickled, torch.Tensor) and pickled.numel() == 0):
            warnings.warn(f"{prefix}_extra_state is a pickle and was not read, so delayed scales restart", stacklevel=2)

        scale, history = found = [state_dict.pop(prefix + key, None) for key in _SCALING_KEYS]
        if scale is not None and history is not None:
            try:
                loaded = DelayedState.loaded(scale, history, prefix + "delayed_scaling.")
                state.delayed = loaded if state.delayed is None else state.delayed.load(loaded)
            except NybbleError as error:
                errors.append(str(error))
        elif scale is not None or history is not None:
            missing_keys.extend(prefix + key for key, t in zip(_SCALING_KEYS, found, strict=True) if t is None)
        elif any(prefix + name in state_dict for name in self._parameters):
            state.delayed = None
        super()._load_from_state_dict(state_dict, prefix, *args)


def create_scales(model: torch.nn.Module, recipe: Recipe) -> None:
    """Gives each layer the `state_dict` keys that it gains by training under `recipe`, with their initial values.

    Loaders that fill in a model's own `state_dict`, such as `torch.distributed.checkpoint`, need this first.
    """
    check_type("model", model, torch.nn.Module)
    check_type("recipe", recipe, Recipe)
    for module in model.modules():
        if isinstance(module, QuantizingModule) and recipe.delayed():
            module._nybble_state.create_scales(recipe.plan(), next(module.parameters()).device)


def plain_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """The `state_dict` without scaling state, which the model loads strictly as it was before `convert`."""
    return {key: value for key, value in model.state_dict().items() if not key.endswith(_SCALING_KEYS)}
