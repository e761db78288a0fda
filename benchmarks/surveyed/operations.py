"""The tables of functions on tensors and arrays: the quantizer, what is fused with it, and products."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import fused as fused_benchmark
import ggml
import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F
from layers import uneven
from matmul import loop

import nybble
from nybble import fitting, fused
from surveyed.feature import Feature, Pair, multiplications
from surveyed.inputs import Input, inputs, normal, only

Tensor = torch.Tensor
BITS = {2: torch.int16, 4: torch.int32}
EVERY = inputs(1024)
FEWER = inputs(1024, most_tokens=10_000)
DENSE = inputs(1024, most_tokens=10_000, without=("transposed", "strided", "float16"))


def as_bits(x: Tensor) -> Tensor:
    """Contiguous, since PyTorch's strided loops are far from any limit."""
    return x.contiguous().view(BITS[x.element_size()])


def against_a_copy(function: Callable[[Tensor], object], reads: int, case: Input) -> Pair:
    """The copy narrows each element to a byte. A scale for the whole tensor needs a second read."""
    x, out = case.tensor(), torch.empty(case.rows, case.cols, dtype=torch.uint8)
    bits = as_bits(x)
    return partial(function, x), partial(out.copy_, bits) if reads == 1 else lambda: (bits.amax(), out.copy_(bits))


def quantizer(name: str, function: Callable[[Tensor], object], reads: int, table: dict[str, Input] = FEWER) -> Feature:
    return Feature(name, "a copy", partial(against_a_copy, function, reads), table, is_limit=True)


def quantize(scheme: str, axis: str = "row", **options: Any) -> Callable[[Tensor], object]:
    return partial(nybble.quantize, scheme=nybble.scheme(scheme, **options), axis=axis)


def dequantizer(scheme: str, axis: str = "row", **options: Any) -> Feature:
    def build(case: Input) -> Pair:
        q = quantize(scheme, axis, **options)(case.tensor())
        out, codes = (torch.ones(q.shape, dtype=kind) for kind in (BITS[case.dtype.itemsize], torch.uint8))
        return partial(q.dequantize, case.dtype), partial(out.copy_, codes)

    name = " ".join(["dequantize", scheme, *(["by columns"] if axis == "column" else []), *options])
    return Feature(name, "a copy", build, DENSE | only(EVERY, "float16"), is_limit=True)


def transposed(case: Input) -> Pair:
    q = nybble.quantize(case.tensor(), "mxfp8")
    return lambda: q.T, lambda: (q.data.T.contiguous(), q.scales.T.contiguous())


def encoded(case: Input) -> Pair:
    x = case.tensor()
    return partial(nybble.encode, x, "e4m3"), partial(x.to, torch.float8_e4m3fn)


def decoded(case: Input) -> Pair:
    codes = nybble.encode(case.tensor(), "e4m3")
    return partial(nybble.decode, codes, "e4m3"), codes.view(torch.float8_e4m3fn).float


def largest(case: Input) -> Pair:
    x = case.tensor()
    return partial(nybble.amax, x), as_bits(x).amax


QUANTIZER = [
    quantizer("quantize fp8", quantize("fp8"), 2, EVERY),
    quantizer("quantize mxfp8", quantize("mxfp8"), 1, EVERY),
    quantizer("quantize nvfp4", quantize("nvfp4"), 2, EVERY),
    *(
        quantizer(f"quantize {name}", quantize(name), 1)
        for name in ("fp8_row", "fp8_block", "fp8_block2d", "mxfp4", "mxint8")
    ),
    quantizer("quantize nvfp4_2d", quantize("nvfp4_2d"), 2),
    *(quantizer(f"quantize {name} by columns", quantize(name, "column"), 1) for name in ("fp8_row", "mxfp4")),
    quantizer("quantize mxfp8 both ways", partial(nybble.quantize_both, rowwise="mxfp8"), 1),
    quantizer("quantize nvfp4 stochastic", quantize("nvfp4", rounding="stochastic"), 2),
    quantizer("quantize nvfp4 hadamard", quantize("nvfp4", hadamard=True), 2),
    quantizer("quantize nvfp4 hadamard by columns", quantize("nvfp4", "column", hadamard=True), 2),
    quantizer("fit nvfp4", partial(fitting.fit, scheme="nvfp4"), 2, only(EVERY, "round", "odd", "float32")),
    *map(dequantizer, ("fp8", "fp8_block2d", "mxfp8", "nvfp4")),
    dequantizer("mxfp4", "column"),
    dequantizer("nvfp4", hadamard=True),
    Feature("transpose mxfp8", "PyTorch", transposed, inputs(1024, 1000, ("transposed", "strided", "float16"))),
    Feature("encode e4m3", "PyTorch", encoded, FEWER),
    Feature("decode e4m3", "PyTorch", decoded, DENSE),
    Feature("amax", "a read", largest, EVERY, is_limit=True),
]


def fused_feature(name: str, scheme: str | None, table: dict[str, Input] = FEWER) -> Feature:
    def build(case: Input) -> Pair:
        operation = fused_benchmark.operations(case.cols)[name]
        widen = 1 / min(1, *operation.widths)
        tensors = [case.tensor(width * widen) for width in operation.widths]
        request = fused.Request(scheme, row_sum=case.dtype if operation.row_sum else None)
        return partial(operation.ours, *tensors, request), partial(
            fused_benchmark.unfused(operation, request), *tensors
        )

    baseline = "PyTorch, then quantize" if scheme else "PyTorch"
    return Feature(f"{name}, {scheme or 'plain'}", baseline, build, table)


BFLOAT16 = inputs(1024, 10_000, ("float32", "float16"))  # that benchmark's norms have bfloat16 weights
FUSED = [
    fused_feature("layer_norm", "mxfp8", BFLOAT16 | only(EVERY, "100000 tokens")),
    fused_feature("layer_norm", None, BFLOAT16),
    fused_feature("rms_norm", "nvfp4", BFLOAT16),
    fused_feature("gelu", "fp8"),
    fused_feature("gelu", None),
    fused_feature("swiglu", "mxfp4"),
    fused_feature("gelu_backward", "mxfp8"),
    fused_feature("swiglu_backward", None),
    fused_feature("bias_gradient", "mxfp4"),
]


def plain_product(case: Input, w: Tensor) -> Callable[[], Tensor]:
    """PyTorch's. Changing the operands' type is not timed."""
    return partial(F.linear, case.tensor().to(case.fastest_dtype), w.to(case.fastest_dtype))


def linear(tokens: str | None, weights: str, table: dict[str, Input]) -> Feature:
    def build(case: Input) -> Pair:
        x, w = case.tensor(), case.weight()
        a = x if tokens is None else nybble.quantize(x, tokens)
        return partial(nybble.linear, a, nybble.quantize(w, weights)), plain_product(case, w)

    return Feature(f"linear {tokens or 'plain'} x {weights}", "PyTorch", build, table, multiplications)


def against_ggml(tokens: str | None, weights: str) -> Feature:
    """ggml rounds its tokens to 8 bits within the call, and only its MXFP4 has a faster, repacked layout."""

    def build(case: Input) -> Pair:
        x, w = case.tensor(), case.weight().float()
        q = nybble.quantize(w, weights)
        theirs = ggml.product(x, ggml.weights(w, weights, 1, repacked=weights == "mxfp4"))
        return lambda: nybble.linear(x if tokens is None else nybble.quantize(x, tokens), q), theirs

    table = only(EVERY, "1 tokens", "10 tokens", "100 tokens", "1000 tokens")
    return Feature(f"linear {tokens or 'plain'} x {weights}, over ggml", "ggml", build, table, multiplications)


def plain_matmul(case: Input) -> Pair:
    w = case.weight().T.contiguous()
    return partial(nybble.matmul, case.tensor(), w), plain_product(case, w.T)


def weight_gradient(case: Input) -> Pair:
    x, grad = case.tensor(), normal((case.rows, case.outs), case.dtype)
    a, b = (nybble.quantize(operand, "mxfp4", axis="column") for operand in (grad, x))
    grad, x = grad.to(case.fastest_dtype), x.to(case.fastest_dtype)
    return partial(nybble.matmul, a, b, transpose_a=True), partial(torch.mm, grad.T, x)


def with_epilogue(case: Input) -> Pair:
    x, w, bias = case.tensor(), case.weight(), normal((case.outs,), case.dtype)
    product, wide_bias = plain_product(case, w), bias.to(case.fastest_dtype)
    return partial(nybble.matmul, x, w.T, bias=bias, activation="gelu"), lambda: F.gelu(product(wide_bias))


def split_precision(case: Input) -> Pair:
    x, w = case.tensor().float(), case.weight().float()
    return partial(nybble.matmul, x, w.T, precision="bf16x3"), partial(F.linear, x, w)


def grouped(case: Input) -> Pair:
    sizes, x, w = uneven(case.rows, 16), case.tensor(), normal((16, case.outs, case.cols), case.dtype).mT
    a, b = x.to(case.fastest_dtype), w.to(case.fastest_dtype)
    out = a.new_empty(case.rows, case.outs)
    return partial(nybble.matmul, x, w, group_sizes=sizes), partial(loop, a, b, sizes, out)


def batched(case: Input) -> Pair:
    """A matrix for each row of the case, a sixteenth as wide."""
    k, n = case.cols // 16, case.outs // 16
    a, b = normal((case.rows, n, k), case.dtype), normal((case.rows, k, n), case.dtype).clone()
    return partial(nybble.matmul, a, b), partial(torch.bmm, a.to(case.fastest_dtype), b.to(case.fastest_dtype))


SERVING = inputs(1024, most_tokens=1000)
TOKENS_ALONE = only(EVERY, "1 tokens", "10 tokens", "100 tokens", "round", "odd")
PRODUCTS = [
    linear("mxfp4", "mxfp4", DENSE),
    linear("nvfp4", "nvfp4", DENSE),
    linear("fp8", "fp8", DENSE),
    linear("fp8_block", "fp8_block2d", TOKENS_ALONE),
    linear("mxfp8", "mxfp4", TOKENS_ALONE),
    linear("mxint8", "mxfp4", TOKENS_ALONE),
    linear(None, "mxfp4", SERVING),
    linear(None, "nvfp4", TOKENS_ALONE),
    linear(None, "fp8_row", SERVING),
    Feature("matmul", "PyTorch", plain_matmul, FEWER, multiplications),
    Feature("matmul mxfp4 by columns", "PyTorch", weight_gradient, DENSE, multiplications),
    Feature("matmul bias, GELU", "PyTorch", with_epilogue, SERVING, multiplications),
    Feature("matmul bf16x3", "PyTorch float32", split_precision, TOKENS_ALONE, multiplications),
    Feature("matmul 16 groups", "a loop of torch.mm", grouped, inputs(512, 10_000), multiplications),
    Feature(
        "matmul batch", "torch.bmm", batched, TOKENS_ALONE | only(EVERY, "small round", "float32"), multiplications
    ),
]


# ggml is built for one instruction set, and has no switch.
if ("GGML_LIB" in os.environ or importlib.util.find_spec("llama_cpp")) and "NYBBLE_CPU_TARGET" not in os.environ:
    PRODUCTS += [against_ggml(None, "mxfp4"), against_ggml("mxint8", "mxfp4"), against_ggml(None, "nvfp4")]


def numpy_feature(name: str, baseline: str, pair: Callable[..., Pair], most_tokens: int, **options: Any) -> Feature:
    def build(case: Input) -> Pair:
        case = dataclasses.replace(case, dtype=torch.float32) if case.dtype == torch.bfloat16 else case
        return pair(case.tensor().numpy(), case.weight().numpy())

    return Feature(name, baseline, build, inputs(512, most_tokens, ("float32",)), apart=True, **options)


def numpy_product(x: np.ndarray, w: np.ndarray) -> Callable[[], object]:
    """NumPy multiplies only float32 with a unit stride quickly."""
    x, w = (array.astype(np.float32) for array in (x, w))
    return partial(np.matmul, x, w.T)


NUMPY = [
    numpy_feature(
        "encode e4m3",
        "ml_dtypes",
        lambda x, _: (partial(nybble.encode, x, "e4m3"), partial(x.astype, ml_dtypes.float8_e4m3fn)),
        1000,
    ),
    numpy_feature(
        "quantize mxfp4",
        "a copy",
        lambda x, _: (partial(nybble.quantize, x, "mxfp4"), partial(np.copyto, np.empty(x.shape, x.dtype), x)),
        100_000,
        is_limit=True,
    ),
    numpy_feature(
        "matmul",
        "NumPy",
        lambda x, w: (partial(nybble.matmul, x, w.T), numpy_product(x, w)),
        10_000,
        work=multiplications,
    ),
    numpy_feature(
        "linear plain x nvfp4",
        "NumPy",
        lambda x, w: (partial(nybble.linear, x, nybble.quantize(w, "nvfp4")), numpy_product(x, w)),
        1000,
        work=multiplications,
    ),
]
