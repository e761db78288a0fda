"""Layers for PyTorch, with Transformer Engine's names: `import nybble.pytorch as te`."""

from nybble.pytorch import distributed, ops, optimizers, quantization, router, utils
from nybble.pytorch.attention import DotProductAttention, InferenceParams, MultiheadAttention, RotaryPositionEmbedding
from nybble.pytorch.cpu_offload import ManualOffloadSynchronizer, get_cpu_offload_context, mark_not_offload
from nybble.pytorch.cross_entropy import parallel_cross_entropy
from nybble.pytorch.distributed import CudaRNGStatesTracker, checkpoint
from nybble.pytorch.graph import make_graphed_callables
from nybble.pytorch.installation import install_as_transformer_engine
from nybble.pytorch.models.conversion import convert, unquantized
from nybble.pytorch.models.packed import pack, packed_weights
from nybble.pytorch.models.packed_weight import PackedWeight
from nybble.pytorch.models.pretrained import from_pretrained
from nybble.pytorch.module.base import TransformerEngineBaseModule
from nybble.pytorch.module.grouped_linear import GroupedLinear
from nybble.pytorch.module.layernorm_linear import LayerNormLinear
from nybble.pytorch.module.layernorm_mlp import LayerNormMLP
from nybble.pytorch.module.linear import Linear
from nybble.pytorch.module.norms import LayerNorm, RMSNorm
from nybble.pytorch.module.padding import Fp8Padding, Fp8Unpadding
from nybble.pytorch.parallel.checkpoints import as_dtensors
from nybble.pytorch.parallel.deferral import share_amaxes_once
from nybble.pytorch.parallel.experts import ExpertExchange
from nybble.pytorch.parallel.fsdp import gather_weights_quantized
from nybble.pytorch.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from nybble.pytorch.ptq.in_place import quantize_weights
from nybble.pytorch.runtime.contexts import (
    autocast,
    fp8_autocast,
    get_default_recipe,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp4_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from nybble.pytorch.runtime.state_dict import create_scales, plain_state_dict
from nybble.pytorch.stored.model_init import QuantizedTensor, fp8_model_init, quantized_model_init
from nybble.pytorch.transformer import TransformerLayer
from nybble.pytorch.utils import (
    UserBufferQuantizationMode,
    destroy_ub,
    get_cudnn_version,
    get_device_compute_capability,
    initialize_ub,
)

__all__ = [
    "CudaRNGStatesTracker",
    "DotProductAttention",
    "ExpertExchange",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "ManualOffloadSynchronizer",
    "MultiheadAttention",
    "PackedWeight",
    "QuantizedTensor",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "TransformerEngineBaseModule",
    "TransformerLayer",
    "UserBufferQuantizationMode",
    "as_dtensors",
    "autocast",
    "checkpoint",
    "convert",
    "create_scales",
    "destroy_ub",
    "distributed",
    "fp8_autocast",
    "fp8_model_init",
    "from_pretrained",
    "gather_weights_quantized",
    "get_cpu_offload_context",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "initialize_ub",
    "install_as_transformer_engine",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp4_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "make_graphed_callables",
    "mark_not_offload",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "ops",
    "optimizers",
    "pack",
    "packed_weights",
    "parallel_cross_entropy",
    "plain_state_dict",
    "quantization",
    "quantize_weights",
    "quantized_model_init",
    "router",
    "share_amaxes_once",
    "unquantized",
    "utils",
]
