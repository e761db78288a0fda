"""Small modules that `Sequential` fuses. They compute in the dtype of `torch.autocast`, or else of their weights."""

from nybble.pytorch.ops._base import BasicOperation, FusedOperation, FusibleOperation
from nybble.pytorch.ops.activations import (
    GEGLU,
    GELU,
    GLU,
    QGEGLU,
    QGELU,
    ClampedSwiGLU,
    ReGLU,
    ReLU,
    ScaledSwiGLU,
    SiLU,
    SReGLU,
    SReLU,
    SwiGLU,
)
from nybble.pytorch.ops.collectives import AllGather, AllReduce, ReduceScatter
from nybble.pytorch.ops.linear import BasicLinear, Bias, GroupedLinear, Linear
from nybble.pytorch.ops.norms import L2Normalization, LayerNorm, RMSNorm
from nybble.pytorch.ops.sequential import Sequential
from nybble.pytorch.ops.simple import (
    AddExtraInput,
    ConstantScale,
    Dropout,
    Identity,
    MakeExtraOutput,
    Quantize,
    Reshape,
)

__all__ = [
    "GEGLU",
    "GELU",
    "GLU",
    "QGEGLU",
    "QGELU",
    "AddExtraInput",
    "AllGather",
    "AllReduce",
    "BasicLinear",
    "BasicOperation",
    "Bias",
    "ClampedSwiGLU",
    "ConstantScale",
    "Dropout",
    "FusedOperation",
    "FusibleOperation",
    "GroupedLinear",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "Linear",
    "MakeExtraOutput",
    "Quantize",
    "RMSNorm",
    "ReGLU",
    "ReLU",
    "ReduceScatter",
    "Reshape",
    "SReGLU",
    "SReLU",
    "ScaledSwiGLU",
    "Sequential",
    "SiLU",
    "SwiGLU",
]
