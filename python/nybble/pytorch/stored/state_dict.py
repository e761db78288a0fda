"""Weights that are stored quantized, in a `state_dict`."""

from __future__ import annotations

from typing import Any

import torch

from nybble.pytorch.stored.store import Store
from nybble.pytorch.stored.tensor import QuantizedTensor

Tensor = torch.Tensor
CODES_SUFFIX = ".codes"


def _quantized_parameters(module: torch.nn.Module) -> list[tuple[str, QuantizedTensor]]:
    parameters: dict[str, Any] = module._parameters
    return [(name, value) for name, value in parameters.items() if isinstance(value, QuantizedTensor)]


def save_quantized(module: torch.nn.Module, destination: dict[str, Any], prefix: str) -> None:
    """Adds `<name>.codes` for each quantized parameter.

    A format that holds only plain tensors keeps the parameter's values, which need not round to the same codes again.
    """
    for name, weight in _quantized_parameters(module):
        if (saved := destination[prefix + name]) is not weight:
            saved._in_state_dict = True
        destination[prefix + name + CODES_SUFFIX] = weight.codes


def load_quantized(module: torch.nn.Module, state_dict: dict[str, Any], prefix: str) -> None:
    """Takes the keys that `save_quantized` adds, and puts each quantized parameter's entry in that parameter's form."""
    codes = {name: state_dict.pop(prefix + name + CODES_SUFFIX, None) for name in module._parameters}
    for name, weight in _quantized_parameters(module):
        values = state_dict.get(prefix + name)
        if not isinstance(values, Tensor) or values.shape != weight.shape:
            continue  # PyTorch reports it
        if not (isinstance(values, QuantizedTensor) and values.scheme_key == weight.scheme_key):
            state_dict[prefix + name] = _restored(weight, values.detach(), codes[name])


def _restored(like: QuantizedTensor, values: Tensor, codes: Any) -> QuantizedTensor:
    """The values decide. `codes` count only if they agree, and then tell whether the values are a master copy."""
    store = Store.zeros(like.scheme_key, like.shape, like.dtype, values.device)
    restored = QuantizedTensor(store).quantize_(values)
    if not isinstance(codes, Tensor) or (codes.shape, codes.dtype) != (store.codes.shape, torch.uint8) or codes.is_meta:
        return restored
    saved = Store(codes.to(values.device, copy=True), store.key, store.shape, store.dtype)
    if values.dtype == store.dtype and torch.equal(saved.values(), values):
        return QuantizedTensor(saved)
    if values.dtype == store.dtype and torch.equal(saved.codes, store.codes):
        store.master = values.clone(memory_format=torch.contiguous_format)
    return restored
