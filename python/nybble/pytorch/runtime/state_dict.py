"""What layers put in their `state_dict` besides parameters."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.errors import NybbleError
from nybble.pytorch.runtime.delayed import DelayedState
from nybble.pytorch.runtime.scope import current_scope
from nybble.pytorch.runtime.state import LayerState
from nybble.pytorch.stored.state_dict import CODES_SUFFIX, load_quantized, save_quantized
from nybble.recipe import Recipe

_SCALING_KEYS = ("delayed_scaling.scale", "delayed_scaling.amax_history")


class ExtraStateModule(torch.nn.Module):
    """Has the key `_extra_state`, as Transformer Engine's layers do, so that checkpoints load strictly either way.

    It is saved as an empty tensor, and may be missing on loading.
    """

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """Transformer Engine keeps its delayed scales here as a pickle. That could run any code, and is not read."""
        _warn_if_pickled(state)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict.setdefault(prefix + "_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _warn_if_pickled(state: object) -> None:
    if state is not None and not (isinstance(state, torch.Tensor) and state.numel() == 0):
        warnings.warn("_extra_state is a pickle and was not read, so delayed scales restart", stacklevel=2)


class QuantizingModule(torch.nn.Module):
    """Once a layer has trained under delayed scaling, its `state_dict` has two more plain tensors for each product.

    They are `delayed_scaling.scale` [3] and `delayed_scaling.amax_history` [3, length], after the prefix of that
    product's weight; a grouped product has three rows for each expert. Loading a `state_dict` that has the layer's
    parameters but not these restarts its scales.
    """

    _nybble_states: dict[str, LayerState]  # by prefix

    def _replicate_for_data_parallel(self) -> Any:
        scope = current_scope.get()
        if scope is not None and scope.plan is not None:
            raise NybbleError("te.autocast does not reach the threads of nn.DataParallel: use DistributedDataParallel")
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        save_quantized(self, destination, prefix)
        for name, state in self._nybble_states.items():
            if (delayed := state.delayed) is not None:
                # `torch.distributed.checkpoint.state_dict` follows each key as a path of attributes.
                vars(self)[name + "delayed_scaling"] = delayed
                for key, tensor in zip(_SCALING_KEYS, (delayed.scale, delayed.amax_history), strict=True):
                    destination[prefix + name + key] = tensor

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        metadata, _, missing_keys, _, errors = args
        if (version := metadata.get("version", 1)) > self._version:
            errors.append(f"{prefix[:-1] or 'the layer'} was saved in version {version}, expected {self._version}")
            return
        if type(self).set_extra_state is torch.nn.Module.set_extra_state:  # a converted layer takes the key too
            _warn_if_pickled(state_dict.pop(prefix + "_extra_state", None))
        for name, state in self._nybble_states.items():
            state.weight_cache.clear()
            keys = [prefix + name + key for key in _SCALING_KEYS]
            scale, history = found = [state_dict.pop(key, None) for key in keys]
            if scale is not None and history is not None:
                try:
                    loaded = DelayedState.loaded(state.experts, scale, history, f"{prefix}{name}delayed_scaling.")
                    state.delayed = loaded if state.delayed is None else state.delayed.load(loaded)
                except NybbleError as error:
                    errors.append(str(error))
            elif scale is not None or history is not None:
                missing_keys.extend(key for key, tensor in zip(keys, found, strict=True) if tensor is None)
            elif any(prefix + name in state_dict for name in self._parameters):
                state.delayed = None
        load_quantized(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)


def create_scales(model: torch.nn.Module, recipe: Recipe) -> None:
    """Gives each layer the `state_dict` keys that it gains by training under `recipe`, with their initial values.

    Loaders that fill in a model's own `state_dict`, such as `torch.distributed.checkpoint`, need this first.
    """
    check_type("model", model, torch.nn.Module)
    check_type("recipe", recipe, Recipe)
    for module in model.modules():
        if isinstance(module, QuantizingModule) and recipe.delayed():
            for state in module._nybble_states.values():
                state.create_scales(recipe.plan(), next(module.parameters()).device)


def plain_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """The `state_dict` without scaling state or nybble's `_extra_state` keys, for a model of plain PyTorch layers."""
    check_type("model", model, torch.nn.Module)
    ours: set[str] = set()
    for prefix, module in model.named_modules(remove_duplicate=False):
        keys = ["_extra_state"] if isinstance(module, ExtraStateModule) else []
        if isinstance(module, QuantizingModule):
            keys += [name + key for name in module._nybble_states for key in _SCALING_KEYS]
            keys += [name + CODES_SUFFIX for name in module._parameters]
        ours.update(f"{prefix}.{key}" if prefix else key for key in keys)
    return {key: value for key, value in model.state_dict().items() if key not in ours}
