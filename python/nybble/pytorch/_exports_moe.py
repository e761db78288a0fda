"""Public names, on their way into `__init__.py`."""

from nybble.pytorch import optimizers, router
from nybble.pytorch.cross_entropy import parallel_cross_entropy
from nybble.pytorch.padding import Fp8Padding, Fp8Unpadding
from nybble.pytorch.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from nybble.pytorch.quantized_weight import QuantizedTensor, fp8_model_init, quantized_model_init

__all__ = [
    "Fp8Padding",
    "Fp8Unpadding",
    "QuantizedTensor",
    "fp8_model_init",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "optimizers",
    "parallel_cross_entropy",
    "quantized_model_init",
    "router",
]
