"""FP8 and FP4 for transformers. This package needs only NumPy; layers are in `nybble.pytorch`."""

from nybble import cpu, cuda, fused, recipe, tuning
from nybble._core import __version__
from nybble._matmul import matmul
from nybble.errors import ArgumentError, ArgumentTypeError, CheckpointError, DeviceError, NybbleError, ShapeError
from nybble.ops import DelayedScale, amax, decode, encode, linear, quantize, quantize_both
from nybble.schemes import FORMATS, SCHEMES, Scheme, scheme
from nybble.tensor import QuantizedTensor

__all__ = [
    "FORMATS",
    "SCHEMES",
    "ArgumentError",
    "ArgumentTypeError",
    "CheckpointError",
    "DelayedScale",
    "DeviceError",
    "NybbleError",
    "QuantizedTensor",
    "Scheme",
    "ShapeError",
    "__version__",
    "amax",
    "cpu",
    "cuda",
    "decode",
    "encode",
    "fused",
    "linear",
    "matmul",
    "quantize",
    "quantize_both",
    "recipe",
    "scheme",
    "tuning",
]
