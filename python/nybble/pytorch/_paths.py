"""Transformer Engine's import paths, where nybble keeps the same names elsewhere. Importing this module adds them."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
import types
from typing import Any

from nybble.pytorch import ops, quantization
from nybble.pytorch.attention import dot_product, multi_head
from nybble.pytorch.module.base import TransformerEngineBaseModule
from nybble.pytorch.module.grouped_linear import GroupedLinear
from nybble.pytorch.module.layernorm_linear import LayerNormLinear
from nybble.pytorch.module.layernorm_mlp import LayerNormMLP
from nybble.pytorch.module.linear import Linear
from nybble.pytorch.module.norms import LayerNorm, RMSNorm
from nybble.pytorch.module.padding import Fp8Padding, Fp8Unpadding
from nybble.pytorch.stored.model_init import QuantizedTensor
from nybble.pytorch.utils import UserBufferQuantizationMode, destroy_ub, initialize_ub

PACKAGE = "nybble.pytorch"

_LAYERS = {
    "fp8_padding": Fp8Padding,
    "fp8_unpadding": Fp8Unpadding,
    "grouped_linear": GroupedLinear,
    "layernorm": LayerNorm,
    "layernorm_linear": LayerNormLinear,
    "layernorm_mlp": LayerNormMLP,
    "linear": Linear,
    "rmsnorm": RMSNorm,
}
_BUFFERS = [initialize_ub, destroy_ub, UserBufferQuantizationMode]

_SAME_MODULES = {
    "attention.dot_product_attention": dot_product,
    "attention.multi_head_attention": multi_head,
    "fp8": quantization,
}
_CONTENTS: dict[str, list[Any]] = {
    "module": [*_LAYERS.values(), *_BUFFERS],
    "module.base": [TransformerEngineBaseModule, *_BUFFERS],
    **{f"module.{file}": [layer] for file, layer in _LAYERS.items()},
    "ops.basic": [getattr(ops, name) for name in ops.__all__],
    "ops.basic.l2normalization": [ops.L2Normalization],
    "ops.op": [ops.BasicOperation, ops.FusedOperation, ops.FusibleOperation],
    "quantized_tensor": [QuantizedTensor],
    "tensor": [QuantizedTensor],
}


def add_module(name: str, module: types.ModuleType | None = None) -> types.ModuleType:
    """Makes `import name` give `module`, or else a new and empty package, as `os` does for `os.path`."""
    if module is None:
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
    sys.modules[name] = module
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


for _path, _module in _SAME_MODULES.items():
    add_module(f"{PACKAGE}.{_path}", _module)
for _path, _contents in _CONTENTS.items():
    _module = sys.modules.get(f"{PACKAGE}.{_path}") or add_module(f"{PACKAGE}.{_path}")
    vars(_module).update({each.__name__: each for each in _contents})
