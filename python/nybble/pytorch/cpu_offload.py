"""Keeps the activations that layers save for the backward pass in host memory."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch

from nybble._arguments import check_type
from nybble.errors import ArgumentError, NybbleError

__all__ = ["ManualOffloadSynchronizer", "get_cpu_offload_context", "mark_not_offload"]

Tensor = torch.Tensor

MIN_BYTES = 2**18  # a smaller tensor frees too little to be worth a transfer


def mark_not_offload(*tensors: Tensor | None) -> None:
    """These tensors, and views of them, stay on their device."""
    for tensor in tensors:
        if tensor is not None:
            check_type("tensors", tensor, Tensor)
            tensor._stays_on_device = True  # type: ignore[attr-defined]


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _is_worth_moving(tensor: Tensor) -> bool:
    """Not a weight, which stays anyway, nor a part of something larger."""
    base = tensor if tensor._base is None else tensor._base
    if type(base) is not Tensor or hasattr(tensor, "_stays_on_device") or hasattr(base, "_stays_on_device"):
        return False
    is_plain = _is_on_gpu(tensor) and tensor.layout == torch.strided
    return is_plain and tensor.nbytes >= MIN_BYTES and tensor.nbytes == tensor.untyped_storage().nbytes()


class _Saved:
    """Copies go on the current stream, which orders them with the kernels that write and read the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.original: Tensor | None = tensor  # holds the marks, but through its node may also hold this object
        self.tensor = tensor.detach()
        self.device = tensor.device
        self.version = tensor._version  # autograd does not check it for a tensor that goes through hooks
        self.may_move = self.is_offloaded = False

    def settle(self) -> None:
        self.may_move = self.original is not None and _is_worth_moving(self.original)
        self.original = None

    def offload(self) -> None:
        if self.may_move and not self.is_offloaded and self.tensor._version == self.version:
            host = torch.empty_like(self.tensor, device="cpu", pin_memory=self.tensor.is_cuda)
            self.tensor, self.is_offloaded = host.copy_(self.tensor, non_blocking=True), True

    def reload(self) -> Tensor:
        if self.is_offloaded:
            self.tensor, self.is_offloaded = self.tensor.to(self.device, non_blocking=True), False
            self.version = self.tensor._version
        elif self.tensor._version != self.version:
            raise NybbleError(
                f"a tensor of shape {list(self.tensor.shape)} was changed in place after a layer had saved it for the "
                "backward pass"
            )
        return self.tensor


class ManualOffloadSynchronizer:
    """Moves one layer's activations at the caller's word. Layers count from 0, in the order that they ran."""

    def __init__(self, model_layers: int) -> None:
        self._layers: list[weakref.WeakSet[_Saved]] = [weakref.WeakSet() for _ in range(model_layers)]

    def _saved_by(self, layer_id: int) -> weakref.WeakSet[_Saved]:
        if layer_id not in range(len(self._layers)):
            raise ArgumentError(f"layer_id is {layer_id!r}, expected 0 to {len(self._layers) - 1}")
        return self._layers[layer_id]

    def start_offload_layer(self, layer_id: int) -> None:
        """Queues the copies to the host. Later work on the stream may reuse the GPU's memory."""
        for saved in self._saved_by(layer_id):
            saved.offload()

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        """Has nothing left to do after `start_offload_layer`."""
        self._saved_by(layer_id)

    def start_reload_layer(self, layer_id: int) -> None:
        """Queues the copies back. Without it, each tensor returns when the backward pass needs it."""
        for saved in self._saved_by(layer_id):
            saved.reload()


class _OffloadContext(contextlib.ContextDecorator):
    def __init__(self, layers: ManualOffloadSynchronizer, offloaded_layers: int) -> None:
        self.layers = layers
        self.offloaded_layers = offloaded_layers
        self.layer_id = 0
        self.saved: list[_Saved] = []

    def _save(self, tensor: Tensor) -> _Saved:
        self.saved.append(_Saved(tensor))
        return self.saved[-1]

    def __enter__(self) -> None:
        self.hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: self._save(tensor), _Saved.reload)
        self.hooks.__enter__()

    def __exit__(self, *exception: object) -> None:
        self.hooks.__exit__(*exception)
        layer_id, self.layer_id = self.layer_id, (self.layer_id + 1) % len(self.layers._layers)
        for saved in self.saved:
            saved.settle()
        self.layers._layers[layer_id], self.saved = weakref.WeakSet(self.saved), []
        if layer_id < self.offloaded_layers:
            self.layers.start_offload_layer(layer_id)


def _synchronize(tensor: Tensor) -> Tensor:
    return tensor


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int | None = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> tuple[Any, ...]:
    """Gives `(context, sync)`. Run each layer inside the context, and then pass its output through `sync`.

    What a layer saves on a GPU moves to pinned host memory when its context exits, and returns when the backward pass
    needs it. The copies do not overlap with computing. Tensors on a CPU stay where they are.

    Args:
        num_layers: How many layers to offload, from the first.
        model_layers: How often a forward pass enters the context.
        manual_synchronization: Adds a third result, a `ManualOffloadSynchronizer`, and leaves the moves to it.
        offload_weights, double_buffering, retain_pinned_cpu_buffers, offload_stream: Hints that do nothing.
    """
    is_on = enabled and offload_activations
    offloaded_layers = 0 if manual_synchronization or not is_on else num_layers
    if is_on and not (isinstance(model_layers, int) and model_layers >= 1):
        raise ArgumentError(f"get_cpu_offload_context: model_layers is {model_layers!r}, expected 1 or more")
    if offloaded_layers is None or (is_on and offloaded_layers not in range(model_layers + 1)):
        raise ArgumentError(f"get_cpu_offload_context: num_layers is {num_layers!r}, expected 0 to {model_layers}")
    layers = ManualOffloadSynchronizer(model_layers)
    context = _OffloadContext(layers, offloaded_layers) if is_on else contextlib.nullcontext()
    return (context, _synchronize, layers) if manual_synchronization else (context, _synchronize)
