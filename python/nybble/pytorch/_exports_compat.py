"""Public names, on their way into `__init__.py`."""

from nybble.pytorch import distributed, ops, quantization, utils
from nybble.pytorch.cpu_offload import ManualOffloadSynchronizer, get_cpu_offload_context, mark_not_offload
from nybble.pytorch.distributed import CudaRNGStatesTracker, checkpoint
from nybble.pytorch.graph import make_graphed_callables
from nybble.pytorch.installation import install_as_transformer_engine
from nybble.pytorch.utils import (
    UserBufferQuantizationMode,
    destroy_ub,
    get_cudnn_version,
    get_device_compute_capability,
    initialize_ub,
)

__all__ = [
    "CudaRNGStatesTracker",
    "ManualOffloadSynchronizer",
    "UserBufferQuantizationMode",
    "checkpoint",
    "destroy_ub",
    "distributed",
    "get_cpu_offload_context",
    "get_cudnn_version",
    "get_device_compute_capability",
    "initialize_ub",
    "install_as_transformer_engine",
    "make_graphed_callables",
    "mark_not_offload",
    "ops",
    "quantization",
    "utils",
]
