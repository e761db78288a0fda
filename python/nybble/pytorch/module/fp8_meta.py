"""Delayed-scaling state in the arrangement that Transformer Engine's users log."""

from __future__ import annotations

import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from nybble._plan import ROLES
from nybble.pytorch.runtime.state import LayerState

Tensor = torch.Tensor


class Scaling(NamedTuple):
    """Multipliers [columns] and amaxes [history length, columns]."""

    scale: Tensor
    amax_history: Tensor


def _columns(scale: Tensor, history: Tensor, roles: slice) -> Scaling:
    """Those of `roles`, and one for a result, which is never quantized."""
    scale = torch.nn.functional.pad(scale.view(-1, len(ROLES))[:, roles], (0, 1), value=1.0)
    history = torch.nn.functional.pad(history.T.unflatten(1, (-1, len(ROLES)))[..., roles], (0, 1))
    return Scaling(scale.flatten(), history.flatten(1))


def snapshot(states: Collection[LayerState]) -> Mapping[str, Any]:
    meta: dict[str, Any] = {"num_gemms": sum(state.experts for state in states), "fp8_checkpoint": False}
    delayed = [state.delayed for state in states if state.delayed is not None]
    if delayed and len(delayed) == len(states):
        scale, history = torch.cat([each.scale for each in delayed]), torch.cat([each.amax_history for each in delayed])
        meta["scaling_fwd"] = _columns(scale, history, slice(0, 2))
        meta["scaling_bwd"] = _columns(scale, history, slice(2, 3))
    return types.MappingProxyType(meta)
