"""Bad input raises a typed error that names the argument."""

import numpy as np
import pytest
import torch

import nybble
import nybble.pytorch as te
from nybble import QuantizedTensor, jit, recipe

pytestmark = pytest.mark.cpu_only

X = torch.ones(4, 32)
Q = nybble.quantize(X, "nvfp4")


def quantized(layer, x, **options):
    with te.autocast():
        return layer(x, **options)


def assigned(attribute, **params):
    chosen = recipe.DelayedScaling()
    setattr(chosen, attribute, recipe.QParams(**params))
    return chosen.schemes()


def second_derivative():
    x = X.clone().requires_grad_()
    torch.autograd.grad(quantized(te.Linear(32, 8), x).sum(), x, create_graph=True)


def fake_input():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(4, 32)
    nybble.quantize(fake, "fp8")


WRONG_TYPES = {
    "x has dtype torch.float64": lambda: nybble.quantize(X.double(), "fp8"),
    "x has dtype int32": lambda: nybble.quantize(np.ones(3, np.int32), "fp8"),
    "x has dtype >f4": lambda: nybble.quantize(np.ones(3, ">f4"), "fp8"),
    "x is uint8": lambda: nybble.quantize(X.byte(), "fp8"),
    "x is a list": lambda: nybble.quantize([1.0], "fp8"),
    "x is a bytes": lambda: nybble.encode(b"1234", "e4m3"),
    "x is a NoneType": lambda: nybble.amax(None),
    "x has layout torch.sparse_coo": lambda: nybble.quantize(X.to_sparse(), "fp8"),
    "FakeTensor with no memory": fake_input,
    "x is a nybble.tensor.QuantizedTensor": lambda: nybble.quantize(Q, "fp8"),
    "params_dtype is torch.int8": lambda: te.Linear(3, 8, params_dtype=torch.int8),
    "tp_group is a int": lambda: te.Linear(3, 8, tp_group=3),
    "amax_reduction_group is a str": lambda: te.autocast(amax_reduction_group="x"),
    "only a base class": recipe.Recipe,
    "scheme is a int": lambda: nybble.quantize(X, 4),
    "seed is a float": lambda: nybble.quantize(X, "fp8", seed=1.5),
    "codes is float32": lambda: nybble.decode(X, "e4m3"),
    "format is a NoneType": lambda: nybble.encode(X, None),
    "hadamard is a str": lambda: nybble.scheme("nvfp4", hadamard="yes"),
    "'colour'": lambda: nybble.scheme("nvfp4", colour="red"),
    "w has dtype torch.int64": lambda: nybble.linear(X, X.long()),
    "bias has dtype torch.float64": lambda: nybble.linear(X, X, torch.ones(4).double()),
    "dtype is torch.int8": lambda: Q.dequantize(torch.int8),
    "out_dtype is torch.float64": lambda: nybble.linear(X, X, out_dtype=torch.float64),
    "scales is float32": lambda: QuantizedTensor.from_parts(Q.data, Q.scales.float(), "nvfp4", Q.shape, 1.0),
    "shape is 4": lambda: QuantizedTensor.from_parts(Q.data, Q.scales, "nvfp4", 4, 1.0),
    "recipe is a str, .* nybble.recipe.NVFP4BlockScaling": lambda: te.autocast(recipe="nvfp4"),
    "recipe is a type, .* nybble.recipe.DelayedScaling": lambda: te.autocast(recipe=recipe.DelayedScaling),
    "disable_rht is the string 'false'": lambda: recipe.NVFP4BlockScaling(disable_rht="false"),
    "stochastic_rounding is the string": lambda: assigned("fp8_quant_bwd_grad", stochastic_rounding="no"),
    "fp8_quant_fwd_input was assigned": lambda: assigned("fp8_quant_fwd_input"),
    "enabled is a DelayedScaling": lambda: te.autocast(recipe.DelayedScaling()),
    "input is torch.bfloat16 but weight is torch.float32": lambda: te.Linear(32, 8)(X.bfloat16()),
    "input has dtype torch.float64": lambda: quantized(te.Linear(32, 8).double(), X.double()),
    "input is a ndarray": lambda: quantized(te.Linear(32, 8), X.numpy()),
    "in_features is a float": lambda: te.Linear(3.0, 8),
    "unknown argument 'dtype'": lambda: te.Linear(3, 8, dtype=torch.float32),
    "model is a dict": lambda: te.plain_state_dict({}),
    "amax_epsilon is a str": lambda: assigned("fp8_quant_bwd_grad", amax_epsilon="0"),
    "model is a Tensor": lambda: te.convert(X),
    "amax_compute_algo is a function": lambda: recipe.DelayedScaling(amax_compute_algo=lambda history: history),
    "fp8_format is a str": lambda: recipe.DelayedScaling(fp8_format="HYBRID"),
    "'marjin'": lambda: recipe.DelayedScaling(marjin=1),
}

WRONG_VALUES = {
    "unknown scheme 'fp5', expected one of: fp8, ": lambda: nybble.quantize(X, "fp5"),
    "unknown format 'e9m9'": lambda: nybble.encode(X, "e9m9"),
    "unknown chip 'h100'": lambda: nybble.scheme("fp8").on("h100"),
    "unknown chip ''": lambda: recipe.MXFP8BlockScaling(chip=""),
    "unknown chip 'gfx90a'": lambda: recipe.MXFP8BlockScaling().on("gfx90a"),
    "unknown axis 'depth'": lambda: nybble.quantize(X, "fp8", axis="depth"),
    "unknown CPU target 'sse9'": lambda: nybble.cpu.set_target("sse9"),
    "x is on device meta": lambda: nybble.quantize(X.to("meta"), "fp8"),
    "x has shape \\[\\]": lambda: nybble.quantize(torch.tensor(1.0), "fp8"),
    "x has 9 dimensions": lambda: nybble.quantize(torch.ones([1] * 9), "fp8"),
    "seed is -1": lambda: nybble.quantize(X, "fp8", seed=-1),
    "codes holds a value above 15": lambda: nybble.decode(torch.tensor([16]).byte(), "e2m1"),
    "saturate is false": lambda: nybble.encode(X, "e2m1", saturate=False),
    "rounding applies to e8m0": lambda: nybble.encode(X, "e4m3", rounding="down"),
    "block is 1x24": lambda: nybble.scheme("mxfp4", block=(1, 24)),
    "block is 'column'": lambda: nybble.scheme("fp8", block="column"),
    "scale_format is e8m0": lambda: nybble.scheme("mxfp4", rule="exact"),
    "scale_max is 448": lambda: nybble.scheme("nvfp4").on("gfx942").replace(scale_max=448),
    "four_over_six excludes": lambda: nybble.scheme("nvfp4", four_over_six="mae", hadamard=True),
    "delayed scaling needs": lambda: nybble.quantize(X, "mxfp8", delayed=nybble.DelayedScale(X[0, :1], X[1])),
    "w has shape \\[4, 16\\], expected \\[N, 32\\]": lambda: nybble.linear(Q, X[:, :16]),
    "bias has shape \\[32\\]": lambda: nybble.linear(X, Q, X[0]),
    "w is on device meta": lambda: nybble.linear(X, X.to("meta")),
    "data has shape \\[4, 16\\], expected \\[4, 32\\]": lambda: QuantizedTensor.from_parts(
        Q.data, Q.scales, "mxfp8", Q.shape
    ),
    "global_scale is missing": lambda: QuantizedTensor.from_parts(Q.data, Q.scales, "nvfp4", Q.shape),
    "global_scale has 3 values": lambda: QuantizedTensor.from_parts(Q.data, Q.scales, "nvfp4", Q.shape, X[0, :3]),
    "negative size": lambda: QuantizedTensor.from_parts(Q.data, Q.scales, "nvfp4", (-4, 32), 1.0),
    "input has shape \\[4, 32\\], expected \\[..., 16\\] to match": lambda: quantized(te.Linear(16, 8), X),
    "input has shape \\[4, 32\\]": lambda: te.Linear(16, 8)(X),
    "weight is on device meta": lambda: quantized(te.Linear(32, 8, device="meta"), X),
    "fp8_output": lambda: quantized(te.Linear(32, 8), X, fp8_output=True),
    "out_features is 8, expected a multiple": lambda: te.Linear(8, 8, tp_size=3, parallel_mode="column"),
    "parameters_split": lambda: te.Linear(8, 8, parameters_split=("a", "b", "c")),
    "create_graph": second_derivative,
    "unknown narrow_cores 'all'": lambda: recipe.MXFP4BlockScaling(narrow_cores="all"),
    "margin is 1099511627776": lambda: recipe.DelayedScaling(margin=2**40),
    "shape is .* fit 64 bits": lambda: QuantizedTensor.from_parts(Q.data, Q.scales, "nvfp4", (2**70, 32), 1.0),
    "fp4_quant_fwd_inp": lambda: assigned("fp4_quant_fwd_inp", power_2_scale=True),
    "no power_2_scale": lambda: assigned("fp8_quant_fwd_inp", power_2_scale=True),
    "amax_epsilon is nan": lambda: assigned("fp8_quant_bwd_grad", amax_epsilon=float("nan")),
    "normalization is .BatchNorm": lambda: te.LayerNormLinear(8, 8, normalization="BatchNorm"),
    "activation is .tanh": lambda: te.LayerNormMLP(8, 8, activation="tanh"),
    "second argument has a default": lambda: te.LayerNormMLP(8, 8, activation=jit.function(lambda x, a=2.0: a * x)),
    "enc_dec_attn_mask is given": lambda: te.TransformerLayer(32, 8, 2)(X[:, None], enc_dec_attn_mask=X.bool()),
    "num_gemms is 0": lambda: te.GroupedLinear(0, 8, 8),
    "fp8_format is E5M2": lambda: recipe.Float8CurrentScaling(fp8_format=recipe.Format.E5M2),
    "history length is 0": lambda: recipe.DelayedScaling(amax_history_len=0),
    "unknown amax_compute_algo 'mean'": lambda: recipe.DelayedScaling(amax_compute_algo="mean"),
    "interval is 2": lambda: recipe.DelayedScaling(interval=2),
    "fp8_dpa is True": lambda: recipe.MXFP8BlockScaling(fp8_dpa=True),
    "at most one": lambda: recipe.Float8BlockScaling(x_block_scaling_dim=2),
    "nvfp4_4over6 is 'some'": lambda: recipe.NVFP4BlockScaling(nvfp4_4over6="some"),
    "CustomRecipe": recipe.CustomRecipe,
}


@pytest.mark.parametrize(("message", "call"), WRONG_TYPES.items(), ids=WRONG_TYPES)
def test_a_wrong_type_is_a_type_error(message, call):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize(("message", "call"), WRONG_VALUES.items(), ids=WRONG_VALUES)
def test_a_wrong_value_is_a_value_error(message, call):
    with pytest.raises(ValueError, match=message):
        call()
