"""`jit.function` inside the quantizer, the GEMM and the layers: each has the bits of the unfused steps."""

import copy
import importlib
import math
import re
from pathlib import Path

import pytest
import torch
from layers import assert_all_same, every_recipe, randomised, run, without_noise
from support import VARIANTS, assert_same, assert_same_quantized
from traced import gated, mish, plain_gated

import nybble
import nybble.pytorch as te
from nybble import fused, jit, recipe


@pytest.mark.parametrize("variant", VARIANTS)
def test_out_scheme_quantizes_the_float32_result(variant):
    scheme = VARIANTS[variant]
    for shape in [(150, 1100), (2, 35, 71), (1, 3, 40), (77,), (0, 32)]:
        x, gate = torch.randn(shape, dtype=torch.bfloat16), torch.randn(shape[-1], dtype=torch.bfloat16)

        q = gated(x, gate, out_scheme=scheme)

        assert_same_quantized(q, nybble.quantize(plain_gated(x, gate), scheme))
        assert (q.shape, q.dtype) == (shape, "bfloat16")


def test_out_scheme_takes_a_type_a_seed_and_quantized_arguments():
    x, gate = torch.randn(2, 70, 200, dtype=torch.bfloat16)
    q, noisy = nybble.quantize(gate, "mxfp8"), nybble.scheme("nvfp4", rounding="stochastic")

    assert_same_quantized(
        gated(x, gate, out_scheme="mxfp8", out_dtype=x.dtype), nybble.quantize(gated(x, gate), "mxfp8")
    )
    assert_same_quantized(
        gated(x, q, out_scheme=noisy, seed=5), nybble.quantize(plain_gated(x, q.dequantize()), noisy, seed=5)
    )


@pytest.mark.parametrize("scheme", nybble.SCHEMES)
def test_a_nan_never_comes_out_finite(scheme):
    x = torch.ones(3, 40)
    x[1, 39] = math.nan

    assert mish(x, out_scheme=scheme).dequantize()[1, 39].isnan()


@pytest.mark.parametrize("shape", [(1, 50, 70), (5, 64, 1), (67, 96, 131), (300, 64, 3)])
def test_a_product_applies_it_to_the_float32_sums(shape):
    m, k, n = shape
    a, b = torch.randn(m, k, dtype=torch.bfloat16), nybble.quantize(torch.randn(n, k) / 4, "mxfp4")
    options = {"bias": torch.randn(n), "alpha": 0.5, "c": torch.randn(m, n), "beta": 2, "transpose_b": True}
    z = nybble.matmul(a, b, out_dtype="float32", **options)
    aux, amax = torch.empty(n, m).T, torch.empty(1)

    y = nybble.matmul(a, b, activation=mish, aux=aux, amax=amax, **options)

    assert_same(y, mish(z).bfloat16())
    assert_same(aux, z)
    assert_same(amax[0], mish(z).abs().max())
    q = nybble.matmul(a, b, activation=mish, out_scheme="mxfp8", **options)
    assert_same_quantized(q, nybble.quantize(mish(z), "mxfp8"))


def test_a_products_backward_pass_has_the_bits_of_autograd(target):
    a, b, saved = torch.randn(2, 37, 48), torch.randn(2, 48, 45), torch.randn(2, 37, 45, requires_grad=True)
    bias_grad = torch.empty(45)
    (expected,) = torch.autograd.grad(mish(saved), saved, nybble.matmul(a, b))

    actual = nybble.matmul(a, b, activation=mish, aux=saved.detach(), backward=True, bias_grad=bias_grad)

    assert_same(actual, expected)
    torch.testing.assert_close(bias_grad, expected.sum((0, 1)), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("half", [35, 128])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_both_halves_of_a_gate_get_their_gradients(half, dtype):
    x, grad = torch.randn(70, 2 * half, dtype=dtype, requires_grad=True), torch.randn(70, half, dtype=dtype)
    (expected,) = torch.autograd.grad(gated(*x.chunk(2, -1)), x, grad)

    outputs = fused.activation_backward(grad, x, gated, fused.Request("mxfp4", "mxfp4", plain=True), gated=True)

    assert_same(outputs.plain, expected)
    assert_same_quantized(outputs.rowwise, nybble.quantize(expected, "mxfp4"))
    assert_same_quantized(outputs.columnwise, nybble.quantize(expected, "mxfp4", axis="column"))


class Unfused(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.function = mlp.activation
        self.first, self.second = (
            te.LayerNormLinear(*mlp.fc1_weight.shape[::-1]),
            te.Linear(*mlp.fc2_weight.shape[::-1]),
        )
        for mine, theirs in zip(self.parameters(), mlp.parameters(), strict=True):
            mine.data.copy_(theirs)

    def forward(self, x):
        return self.second(self.function(*self.first(x).chunk(self.function.arity, -1)))


@every_recipe
@pytest.mark.parametrize("function", [gated, mish], ids=["gated", "ungated"])
def test_a_layer_has_the_bits_of_its_parts(make_recipe, function):
    layer = randomised(te.LayerNormMLP(64, 72, activation=function))
    x, grad = torch.randn(2, 3, 15, 64)

    assert_all_same(*[run(each, x, grad, without_noise(make_recipe)) for each in (layer, Unfused(layer))])


def test_a_layer_runs_unquantized_copied_and_compiled():
    layer = randomised(te.LayerNormMLP(64, 72, activation=gated))
    x, grad = torch.randn(2, 45, 64)
    compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, dynamic=True, backend="aot_eager")

    torch.testing.assert_close(*[torch.autograd.grad(f(x.requires_grad_()), x, grad) for f in (layer, Unfused(layer))])
    assert_all_same(*[run(each, x, grad, recipe.MXFP8BlockScaling()) for each in (compiled, layer)])


def test_a_function_with_the_wrong_arguments_is_refused():
    x, three = torch.ones(4, 4), jit.function(lambda a, b, c: a)

    with pytest.raises(nybble.ArgumentTypeError, match="gated takes 2 arguments, but would get 1"):
        nybble.matmul(x, x, activation=gated)
    with pytest.raises(nybble.ArgumentTypeError, match="mish takes 1 arguments, but would get 2"):
        fused.activation(x, mish, gated=True)
    with pytest.raises(nybble.ArgumentError, match="clamp"):
        fused.activation(x, gated, gated=True, clamp=fused.GateClamp())
    with pytest.raises(nybble.ArgumentError, match="one argument, or two for a gate"):
        te.LayerNormMLP(4, 4, activation=three)


@pytest.mark.cpu_only
def test_the_example_trains_with_its_own_gate(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("custom_activation")
    corpus = example.load_corpus(None, example.CONTEXT)

    summary = example.train(example.soft_capped_gate, corpus, 6, torch.device("cpu"))

    first, last, held_out = map(float, re.findall(r"\d\.\d+", summary))
    assert max(last, held_out) < first - 1
