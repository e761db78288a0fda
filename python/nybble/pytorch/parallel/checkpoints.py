"""Tells `torch.distributed.checkpoint` where the shards of tensor-parallel layers belong."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.errors import ArgumentError
from nybble.pytorch.parallel.collectives import group_called

Tensor = torch.Tensor
_WRAPPERS = ("", "_orig_mod", "_checkpoint_wrapped_module")  # which `get_state_dict` leaves out of names
Owners = dict[str, tuple[Any, str]]
"""The layer and the name there of each parameter that ranks share out, by its full name."""


def _placed(shard: Tensor, layer: Any, name: str) -> Any:
    """Views of `shard`. Rows from several matrices give a dict, since each is shared out on its own."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    if type(shard) not in (Tensor, torch.nn.Parameter):
        raise ArgumentError(f"as_dtensors: {name} is a {type(shard).__name__}, expected a plain tensor")
    views = list(shard.detach().split_with_sizes(vars(layer).get("_sections", {}).get(name, [len(shard)])))
    if layer._ranks.size > 1:
        layer._ranks.check_known()
        mesh = DeviceMesh.from_group(group_called(layer._ranks.name), shard.device.type)
        views = [DTensor.from_local(view, mesh, [Shard(layer._partitions[name])]) for view in views]
    return views[0] if len(views) == 1 else {str(index): view for index, view in enumerate(views)}


def _shards_in(state: Any, owners: Owners, owner: Any = None) -> Iterator[tuple[Any, Any, Any]]:
    """The dict, the key and the owner of each tensor that is under a parameter's name and has its shape."""
    for key, value in state.items():
        found = owners.get(key, owner)
        if isinstance(value, MutableMapping):
            yield from _shards_in(value, owners, found)
        elif found is not None and isinstance(value, Tensor) and value.shape == getattr(*found).shape:
            yield state, key, found


@contextlib.contextmanager
def as_dtensors(state: MutableMapping[str, Any], model: torch.nn.Module) -> Iterator[None]:
    """Inside, the shards of layers with a `tp_group` are DTensors in `state`, on the same memory.

    Call `torch.distributed.checkpoint.save` and `load` in it, and a checkpoint resumes under another `tp_size`. They
    take plain tensors for replicas, and would otherwise keep one rank's shard for all.

    Args:
        state: Holds, at any depth, the dicts that `torch.distributed.checkpoint.state_dict.get_state_dict` gives for
            `model` and its optimizers.
    """
    check_type("state", state, MutableMapping)
    check_type("model", model, torch.nn.Module)
    while isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model = model.module
    owners = {
        ".".join(part for part in (*prefix.split("."), name) if part not in _WRAPPERS): (layer, name)
        for prefix, layer in model.named_modules()
        for name in vars(layer).get("_partitions", ())
    }
    shards = [(where, key, where[key], owner) for where, key, owner in _shards_in(state, owners)]
    if owners and not shards:
        raise ArgumentError(f"as_dtensors: state has no key such as {min(owners)!r}, expected the state of model")
    try:
        for where, key, shard, owner in shards:
            where[key] = _placed(shard, *owner)
        yield
    finally:
        for where, key, shard, _ in shards:
            where[key] = shard
