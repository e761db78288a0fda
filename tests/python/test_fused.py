"""`nybble.fused` against float64 models, and against its own plain results under the plain quantizer."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from fused_cases import (
    CLAMP,
    FUNCTIONS,
    activation_model,
    assert_outputs_of,
    assert_rounded,
    in_float64,
    norm_model,
    operations,
)
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized, threads

import nybble
from nybble import fused
from nybble.fused import Request

GATES = [(name, gated, None) for name in FUNCTIONS for gated in (False, True)] + [("silu", True, CLAMP)]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activations_and_slopes_are_within_a_few_ulps(target, name):
    x = torch.cat([torch.linspace(-9, 9, 20001), torch.linspace(-120, 120, 999), torch.tensor([1e18, -1e18, 1e-30])])
    ones = torch.ones_like(x)
    found = fused.activation(x, name).plain, fused.activation_backward(ones, x, name).plain

    for actual, exact, ulps in zip(found, in_float64(FUNCTIONS[name], ones, x), (6, 16), strict=True):
        assert ((actual - exact).abs() / exact.abs().clamp(min=1 / 16)).max() < ulps * 2.0**-23


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "identity"])
def test_activations_take_their_limits_and_keep_nan(target, name):
    x = torch.tensor([math.inf, -math.inf, -3e38, math.nan])
    top, top_slope = {"sigmoid": (1, 0), "squared_relu": (math.inf, math.inf)}.get(name, (math.inf, 1))

    assert_same(fused.activation(x, name).plain.abs(), torch.tensor([top, 0, 0, math.nan]))
    slopes = fused.activation_backward(torch.ones(4), x, name).plain
    assert_same(slopes.abs(), torch.tensor([top_slope, 0, 0, math.nan]))


def test_a_clamp_keeps_nan(target):
    x = torch.tensor([[math.nan, 1], [1, math.nan]])

    assert fused.activation(x, "silu", gated=True, clamp=CLAMP).plain.isnan().all()
    assert fused.activation_backward(torch.ones(2, 1), x, "silu", gated=True, clamp=CLAMP).plain.isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_gates_and_their_gradients_match_float64(target, dtype):
    for name, gated, clamp in GATES:
        x = torch.randn(2, 5, 150).to(dtype)
        x[0, 0, [0, 75]] = CLAMP.limit  # which still passes a gradient, as in Transformer Engine
        grad = torch.randn(2, 5, 75 if gated else 150).to(dtype)
        y, dx = in_float64(functools.partial(activation_model, name=name, gated=gated, clamp=clamp), grad, x)

        assert_rounded(fused.activation(x, name, gated=gated, clamp=clamp).plain, y, dtype)
        assert_rounded(fused.activation_backward(grad, x, name, gated=gated, clamp=clamp).plain, dx, dtype)


@pytest.mark.parametrize("kind", ["layer", "rms", "l2"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_norms_and_their_gradients_match_float64(target, kind, dtype):
    for cols, (has_weight, has_bias, centered) in itertools.product((7, 64, 333), [(1, 1, 0), (1, 0, 1), (0, 0, 0)]):
        x, grad = (torch.randn(2, 2, 35, cols) + 0.5).to(dtype)
        weight, bias = (torch.randn(cols).to(dtype) if wanted else None for wanted in (has_weight, has_bias))
        settings = {"kind": kind, "zero_centered_gamma": bool(centered)}
        y, *expected = in_float64(functools.partial(norm_model, eps=1e-2, **settings), grad, x, weight, bias)

        outputs, statistics = fused.norm(x, weight, bias, eps=1e-2, **settings)
        gradients = fused.norm_backward(grad, x, statistics, weight, bias, **settings)

        assert_rounded(outputs.plain, y, dtype)
        for actual, exact in zip(gradients, expected, strict=True):
            assert (actual is None) == (exact is None)
            if exact is not None:
                assert_rounded(actual, exact, dtype, noise=2e-5)


def test_a_norm_adds_other_gradients_and_mixes_types(target):
    x, residual = torch.randn(2, 70, 100)
    grad, extra = torch.randn(2, 70, 100).bfloat16()
    weight = torch.randn(100).half()
    y, dx, dw = in_float64(norm_model, grad.double() + extra, x, weight)

    outputs, statistics = fused.norm(x, weight, None, Request(dtype="bfloat16"))
    gradients = fused.norm_backward(grad, x, statistics, weight, extra_grad_output=extra, residual_grad=residual)

    assert_rounded(outputs.plain, y, torch.bfloat16)
    assert_rounded(gradients.input, dx + residual, torch.float32)
    assert_rounded(gradients.weight, dw, torch.float16, noise=2e-5)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.bfloat16, 100), (torch.bfloat16, 0.9)])
def test_a_large_mean_does_not_cancel_the_variance(target, dtype, mean):
    x = (torch.randn(4, 1000) + mean).to(dtype)
    x[3] *= 2.0**53  # whose squares may overflow, though those about the mean do not

    factors = fused.norm(x, eps=0)[1][:, 1]

    torch.testing.assert_close(factors.double(), 1 / x.double().std(-1, correction=0), rtol=2e-6, atol=0)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("scheme", ["fp8", "mxfp4"])
def test_a_norm_never_makes_non_finite_input_finite(poison, scheme):
    x = torch.randn(3, 40)
    x[1, 39] = poison

    for kind in ("layer", "rms"):
        assert not fused.norm(x, request=scheme, kind=kind)[0].rowwise.dequantize()[1, 39].isfinite()


STOCHASTIC = nybble.scheme("nvfp4", rounding="stochastic")


@pytest.mark.parametrize("scheme", [*VARIANTS.values(), STOCHASTIC], ids=[*VARIANTS, "stochastic"])
def test_fused_copies_have_the_bits_of_the_unfused_pair(scheme):
    requests = [
        Request(scheme, seed=3),
        Request(None, scheme, plain=True, seed=3),
        Request(scheme, scheme, row_sum="float32", seed=3),
    ]
    for shape, dtype in (
        ((135, 1100), torch.bfloat16),
        ((70, 512), torch.float32),
        ((3, 10), torch.float16),
        ((9, 4200), torch.bfloat16),
    ):
        for operation, *inputs in operations(*shape, dtype).values():
            plain = operation(*inputs, None).plain
            for request in requests:
                outputs = operation(*inputs, request)
                assert_outputs_of(outputs, plain, request)
                assert torch.equal(outputs.plain, plain) if request.plain else outputs.plain is None


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_are_rounded_to_the_requested_type_first(target, dtype):
    for operation, *inputs in operations(67, 130, torch.float32).values():
        request = Request("fp8_block", "mxfp8", dtype=dtype, row_sum="float32")

        assert_outputs_of(operation(*inputs, request), operation(*inputs, None).plain.to(dtype), request)


def test_delayed_scaling_records_the_amax_of_the_result():
    for operation, *inputs in operations(70, 256, torch.bfloat16).values():
        ours, theirs = (nybble.DelayedScale(torch.full((1,), 3.0), torch.zeros(2)) for _ in range(2))

        outputs = operation(*inputs, Request("fp8", "fp8", delayed=ours))

        assert_same_quantized(outputs.rowwise, nybble.quantize(operation(*inputs, None).plain, "fp8", delayed=theirs))
        assert_same(ours.history, theirs.history)


def test_strides_change_no_bit():
    views = [
        lambda t: t.mT.contiguous().mT if t.ndim == 2 else t,
        lambda t: torch.stack([t, t], -1)[..., 0],
        lambda t: torch.cat([t[..., :1], t], -1)[..., 1:],
    ]
    request = Request("mxfp8", row_sum="float32")
    for (operation, *inputs), view in itertools.product(operations(70, 96, torch.bfloat16).values(), views):
        expected, actual = operation(*inputs, request), operation(*map(view, inputs), request)

        assert_same_quantized(actual.rowwise, expected.rowwise)
        torch.testing.assert_close(actual.row_sum, expected.row_sum)


@pytest.mark.cpu_only
def test_neither_threads_nor_schemes_change_a_sum():
    x, grad = torch.randn(2, 333, 1280).bfloat16()

    def sums(scheme):
        statistics = fused.norm(x)[1]
        outputs = fused.activation_backward(grad, x, "gelu", Request(scheme, scheme, row_sum="float32"))
        return [outputs.row_sum, *fused.norm_backward(grad, x, statistics, x[0].float(), x[1].float())]

    with threads(1):
        expected = sums(None)
    for count, scheme in ((2, "mxfp8"), (3, "fp8_block"), (5, "fp8")):
        with threads(count):
            assert all(map(torch.equal, sums(scheme), expected))


@pytest.mark.parametrize("shape", [(0, 32), (3, 0)])
def test_empty_tensors_work(shape):
    request = Request("nvfp4", "fp8", plain=True, row_sum="float32")
    for operation, *inputs in operations(*shape, torch.float32).values():
        outputs = operation(*inputs, request)

        assert outputs.plain.shape == outputs.rowwise.dequantize().shape == shape
        assert_same(outputs.row_sum, torch.zeros(shape[1]))

    x, ones = torch.empty(shape), torch.ones(shape[1])
    gradients = fused.norm_backward(x, x, fused.norm(x)[1], ones, ones)
    assert_same(torch.stack(gradients[1:]), torch.zeros(2, shape[1]))


@pytest.mark.cpu_only
def test_numpy_arrays_come_back_as_numpy():
    x = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)

    outputs, _ = fused.norm(x, request=Request("mxfp8", plain=True), kind="rms")

    np.testing.assert_allclose(outputs.plain, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5), rtol=1e-5)
    assert outputs.rowwise.shape == (6, 64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: fused.norm(x, x[0, :3]), nybble.ShapeError, r"weight has shape \[3\], expected \[5\]"),
        (lambda x: fused.norm(x, kind="batch"), nybble.ArgumentError, "unknown kind 'batch'"),
        (lambda x: fused.norm(x, eps=-1.0), nybble.ArgumentError, "eps is -1"),
        (lambda x: fused.norm(x, zero_centered_gamma=True), nybble.ArgumentError, "no weight"),
        (lambda x: fused.norm(x[0, 0]), nybble.ShapeError, "x is a scalar"),
        (lambda x: fused.norm(x.double()), nybble.ArgumentTypeError, "x "),
        (lambda x: fused.norm_backward(x[:1], x, x), nybble.ShapeError, "grad_output has shape"),
        (lambda x: fused.norm_backward(x, x, x), nybble.ShapeError, "statistics has shape"),
        (lambda x: fused.activation(x, "tanh"), nybble.ArgumentError, "unknown activation 'tanh'"),
        (lambda x: fused.activation(x, "silu", gated=True), nybble.ShapeError, "even last dimension"),
        (lambda x: fused.activation(x, "relu", clamp=CLAMP), nybble.ArgumentError, "expected gated silu"),
        (lambda x: fused.activation(x, "relu", 3), nybble.ArgumentTypeError, "request is a int"),
        (lambda x: fused.activation_backward(x.T, x, "relu"), nybble.ShapeError, "grad_output has shape"),
        (lambda x: fused.activation_backward(None, x, "relu"), nybble.ArgumentTypeError, "grad_output is None"),
        (lambda x: fused.quantize(x, Request(row_sum=torch.int32)), nybble.ArgumentTypeError, "row_sum is"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 5))
