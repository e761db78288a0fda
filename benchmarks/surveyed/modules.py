"""The tables of PyTorch's modules, eager and compiled. Unless a name says otherwise, both passes are timed."""

import argparse
import copy
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import attention
import torch
import training
from block import Blocks, PlainBlock, decoding_steps
from jit_functions import FUNCTIONS
from layers import mlp, norm_linear, step, uneven
from torch import Tensor, nn

import nybble
import nybble.pytorch as te
from nybble import jit
from nybble.recipe import RECIPES
from surveyed.feature import Feature, Pair, multiplications
from surveyed.inputs import Input, inputs, normal, only

Layers = Callable[[Input], tuple[nn.Module, nn.Module]]
"""Makes PyTorch's layer and nybble's."""

WIDE, NARROW = inputs(512, most_tokens=10_000), inputs(256, most_tokens=10_000, without=("tall", "flat"))
FEW = ("1 tokens", "100 tokens", "round", "odd", "small round", "small odd")


def pick(works: dict[str, Any], ours: str, theirs: str) -> Pair:
    return works[ours], works[theirs]


def layer(name: str, make: Layers, recipe: str | None, table: dict[str, Input], footprint: bool = False) -> Feature:
    def build(case: Input) -> Pair:
        plain, ours = make(case)
        dtype = case.fastest_dtype
        return step(ours.to(case.dtype), case.tensor(), recipe), step(plain.to(dtype), case.tensor().to(dtype), None)

    return Feature(f"{name} {recipe or 'unquantized'}", "PyTorch", build, table, multiplications, footprint=footprint)


def linears(case: Input) -> tuple[nn.Module, nn.Module]:
    return nn.Linear(case.cols, case.outs), te.Linear(case.cols, case.outs, device="cpu")


def converted(case: Input) -> tuple[nn.Module, nn.Module]:
    plain = nn.Sequential(nn.Linear(case.cols, case.outs))
    return plain, te.convert(copy.deepcopy(plain), include="*")


def stored(case: Input) -> tuple[nn.Module, nn.Module]:
    with te.quantized_model_init(recipe=RECIPES["mxfp8"]()):
        return nn.Linear(case.cols, case.outs), te.Linear(case.cols, case.outs, params_dtype=case.dtype, device="cpu")


def served(scheme: str, activations: str | None, case: Input) -> Pair:
    plain, x = nn.Linear(case.cols, case.outs, dtype=case.dtype).requires_grad_(False), case.tensor()
    packed = te.pack(copy.deepcopy(plain), weight=te.PackedWeight(nybble.quantize(plain.weight, scheme), activations))
    return partial(packed, x), partial(plain.to(case.fastest_dtype), x.to(case.fastest_dtype))


class Experts(nn.ModuleList):
    def forward(self, x: Tensor, sizes: list[int]) -> Tensor:
        return torch.cat([expert(rows) for expert, rows in zip(self, x.split(sizes), strict=True)])


def experts(recipe: str, case: Input) -> Pair:
    sizes, dtype = uneven(case.rows, 8), case.fastest_dtype
    ours = te.GroupedLinear(8, case.cols, case.outs, params_dtype=case.dtype, device="cpu")
    plain = Experts(nn.Linear(case.cols, case.outs, dtype=dtype) for _ in sizes)
    return step(ours, case.tensor(), recipe, sizes), step(plain, case.tensor().to(dtype), None, sizes)


LINEAR = [
    layer("Linear", linears, "fp8", WIDE, footprint=True),
    layer("Linear", linears, "mxfp4", WIDE, footprint=True),
    layer("Linear", linears, "nvfp4", WIDE, footprint=True),
    *(layer("Linear", linears, name, only(WIDE, *FEW)) for name in ("fp8_delayed", "fp8_row", "fp8_block", "mxfp8")),
    layer("Linear", linears, None, only(WIDE, *FEW)),
    layer("converted Linear", converted, "mxfp4", only(WIDE, *FEW)),
    layer("stored Linear", stored, "mxfp8", only(WIDE, *FEW)),
    Feature("packed nvfp4, forward", "PyTorch", partial(served, "nvfp4", None), WIDE, multiplications, footprint=True),
    Feature("packed fp8_row w8a8, forward", "PyTorch", partial(served, "fp8_row", "fp8_row"), WIDE, multiplications),
    Feature(
        "packed mxfp4 w4a8, forward", "PyTorch", partial(served, "mxfp4", "mxint8"), only(WIDE, *FEW), multiplications
    ),
    Feature("GroupedLinear fp8", "a loop", partial(experts, "fp8"), NARROW, multiplications),
    Feature("GroupedLinear mxfp4", "a loop", partial(experts, "mxfp4"), NARROW, multiplications, footprint=True),
]


class Sequences(nn.Module):
    """Gives a block its tokens as sequences of up to 100, so that the arithmetic grows as the tokens do."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x.unflatten(0, (-1, 128 if len(x) % 128 == 0 else min(len(x), 100))))


def blocks(case: Input) -> tuple[nn.Module, nn.Module]:
    sizes = case.cols, 4 * case.cols, case.cols // 64
    ours = te.TransformerLayer(*sizes, hidden_dropout=0, attention_dropout=0, attn_input_format="bshd", device="cpu")
    return Sequences(PlainBlock(case.cols, case.cols // 64, 0.0)), Sequences(ours)


def gpt_mlps(case: Input) -> tuple[nn.Module, nn.Module]:
    return mlp(case.cols, 4 * case.cols)


def llama_mlps(case: Input) -> tuple[nn.Module, nn.Module]:
    return mlp(case.cols, 2 * case.outs)


def sequentials(case: Input) -> tuple[nn.Module, nn.Module]:
    plain = nn.Sequential(nn.LayerNorm(case.cols), nn.Linear(case.cols, case.outs), nn.GELU("tanh"))
    ours = te.ops.LayerNorm(case.cols, device="cpu"), te.ops.Linear(case.cols, case.outs, device="cpu"), te.ops.GELU()
    return plain, te.ops.Sequential(*ours)


def norm(kind: str) -> Feature:
    def build(case: Input) -> Pair:
        ours, plain = (getattr(library, kind)(case.cols, device="cpu", dtype=case.dtype) for library in (te, nn))
        return step(ours, case.tensor(), None), step(plain, case.tensor(), None)

    return Feature(kind, "PyTorch", build, WIDE, footprint=True)


def decoded(case: Input) -> Pair:
    """One token after as many as the case has."""
    options = argparse.Namespace(device="cpu", dropout=0.0, split_qkv=False, recipes=["mxfp4"])
    ours, plain = pick(decoding_steps(Blocks(case.cols, options), 1, case.rows), "mxfp4", "PyTorch")
    return torch.inference_mode()(ours), torch.inference_mode()(plain)


BLOCKS = inputs(256, most_tokens=1000, without=("odd", "small odd", "tall", "flat"))
LAYERS = [
    norm("LayerNorm"),
    norm("RMSNorm"),
    layer("LayerNormLinear", lambda case: norm_linear(case.cols, case.outs), "fp8", WIDE),
    layer("LayerNormMLP gelu", gpt_mlps, "fp8", only(NARROW, *FEW)),
    layer("LayerNormMLP swiglu", llama_mlps, "mxfp4", NARROW, footprint=True),
    layer("ops.Sequential", sequentials, "mxfp8", only(WIDE, *FEW)),
    layer("TransformerLayer", blocks, None, only(BLOCKS, "1 tokens", "100 tokens", "round")),
    layer("TransformerLayer", blocks, "fp8", only(BLOCKS, "1 tokens", "100 tokens", "round")),
    layer("TransformerLayer", blocks, "mxfp4", BLOCKS, footprint=True),
    Feature("TransformerLayer mxfp4, decoding", "PyTorch", decoded, only(inputs(1024), "10 tokens", "1000 tokens")),
]


def attended(kind: str) -> Feature:
    def build(case: Input) -> Pair:
        x = normal((1, case.rows, case.cols // 64, 64), case.fastest_dtype)
        return pick(attention.attention_steps(kind, x), "ours", "theirs")

    table = only(NARROW, "10 tokens", "100 tokens", "1000 tokens", "round", "odd")
    return Feature(f"attention, {kind}", "PyTorch", build, table, lambda case: case.rows**2)


def rotated(case: Input) -> Pair:
    """Four heads, with an even number of channels."""
    channels = (case.cols + 7) // 8 * 2
    t = dataclasses.replace(case, cols=4 * channels).tensor().unflatten(1, (1, 4, channels))
    return pick(attention.rotations(t), "ours", "formula")


def permuted(map_type: str, case: Input) -> Pair:
    ours, plain = training.round_trips(case.tensor(), 16, 2, map_type).values()
    return ours[-1], plain[-1]


def routed(score_function: str, case: Input) -> Pair:
    """An expert for every 8 columns."""
    logits = case.tensor(1 / 8)
    return pick(training.routings(logits, min(logits.shape[1] // 2, 8), score_function), "ours", "plain")


def optimized(ours: Any, theirs: Any, case: Input) -> Pair:
    """PyTorch keeps its state in the parameters' type."""
    gradients = [case.tensor()] * 4
    state = {"exp_avg_dtype": case.dtype, "exp_avg_sq_dtype": case.dtype} if theirs is torch.optim.AdamW else {}
    options = {} if state else {"lr": 1e-3, "momentum": 0.9}
    return (
        training.optimizer_step(gradients, ours, **state, **options),
        training.optimizer_step(gradients, theirs, fused=True, **options),
    )


PARAMETERS = inputs(256, most_tokens=10_000, without=("strided", "float16", "tall"))
TRAINING = [
    *map(attended, attention.KINDS),
    Feature("rotary embedding, forward", "PyTorch", rotated, inputs(256)),
    Feature("permutation by mask", "PyTorch", partial(permuted, "mask"), WIDE, footprint=True),
    Feature("permutation by index", "PyTorch", partial(permuted, "index"), WIDE),
    Feature("router softmax", "PyTorch", partial(routed, "softmax"), WIDE),
    Feature("router sigmoid", "PyTorch", partial(routed, "sigmoid"), WIDE),
    Feature(
        "cross entropy",
        "PyTorch",
        lambda case: pick(training.losses(case.tensor()), "both", "plain both"),
        inputs(1024, most_tokens=10_000),
        footprint=True,
    ),
    Feature("FusedAdam", "PyTorch", partial(optimized, te.optimizers.FusedAdam, torch.optim.AdamW), PARAMETERS),
    Feature("FusedSGD", "PyTorch", partial(optimized, te.optimizers.FusedSGD, torch.optim.SGD), PARAMETERS),
]


def compiled(make: Layers) -> Layers:
    def make_compiled(case: Input) -> tuple[nn.Module, nn.Module]:
        plain, ours = make(case)
        return torch.compile(plain, dynamic=False), torch.compile(ours, dynamic=False, fullgraph=True)

    return make_compiled


def traced(case: Input) -> Pair:
    ours, plain = jit.function(FUNCTIONS["geglu"][0]), torch.compile(FUNCTIONS["geglu"][1], dynamic=False)
    x, gate = case.tensor(), case.tensor().clone()
    return partial(ours, x, gate, out_scheme="mxfp8"), lambda: nybble.quantize(plain(x, gate), "mxfp8")


def launched(case: Input) -> Pair:
    x, y = case.tensor().float().flatten(), torch.zeros(case.rows * case.cols)
    kernel = jit.compile(AXPY, arch="cpu")["axpy"]
    return partial(kernel.launch, -(-len(x) // 256), 256, y, x, 2.0, len(x)), partial(y.add_, x, alpha=2)


AXPY = """
__global__ void axpy(float* y, const float* x, float a, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y[i] += a * x[i];
}
"""
COMPILED = [
    layer("Linear", compiled(linears), "fp8", only(WIDE, "10 tokens", "round", "odd")),
    layer("LayerNormMLP swiglu", compiled(llama_mlps), "mxfp4", only(NARROW, "10 tokens", "round")),
    layer("TransformerLayer", compiled(blocks), "mxfp4", only(NARROW, "round")),
    Feature("jit.function geglu", "torch.compile", traced, only(WIDE, "10 tokens", "round", "odd", "transposed")),
    Feature("a CUDA kernel on the CPU", "torch.add", launched, only(WIDE, *FEW), is_limit=True),
]
