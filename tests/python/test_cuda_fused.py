"""The GPU kernels of norms and activations: against the CPU, and against their own plain results for exact bits."""

import math

import pytest
import torch
from fused_cases import CLAMP, FUNCTIONS, assert_outputs_of, operations
from gpus import every_gpu, moved, one_gpu
from support import VARIANTS, assert_same, assert_same_quantized

import nybble
from nybble import fused
from nybble.fused import Request

thorough = pytest.mark.thorough
OPERATIONS = list(operations(1, 2, torch.float32))


def run(gpu, function, *arguments, **options):
    """`Gpu.run` for results that are named tuples."""
    with gpu.active():
        result = function(*moved(arguments, gpu.device), **options)
        return type(result)(*moved(tuple(result), "cpu"))


def assert_close(actual, expected, noise=1e-5):
    eps = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual, expected, rtol=eps + noise, atol=noise, equal_nan=True)


def check_copies(gpu, name, request, shapes, dtype=torch.bfloat16):
    for shape in shapes:
        operation, *inputs = operations(*shape, dtype)[name]
        plain = run(gpu, operation, *inputs, None).plain
        outputs = run(gpu, operation, *inputs, request)

        assert_close(plain, operation(*inputs, None).plain)
        assert_outputs_of(outputs, plain, request)
        assert torch.equal(outputs.plain, plain) if request.plain else outputs.plain is None


QUICK = [
    ("layer norm", Request("fp8", "fp8")),
    ("rms norm", Request("mxfp4", plain=True)),
    ("gelu", Request("fp8", plain=True)),
    ("swiglu", Request("nvfp4")),
    ("swiglu backward", Request("mxfp8", "mxfp8", row_sum="float32")),
]


@one_gpu
@pytest.mark.parametrize(("name", "request_"), QUICK, ids=[name for name, _ in QUICK])
def test_fused_copies_have_the_bits_of_the_unfused_pair(gpu, name, request_):
    check_copies(gpu, name, request_, [(135, 272), (3, 138)])


@thorough
@one_gpu
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.parametrize("variant", ["fp8", "fp8_row", "fp8_block2d", "nvfp4", "nvfp4_rows", "nvfp4_rht"])
def test_every_source_feeds_every_kind_of_pass(gpu, name, variant):
    scheme = VARIANTS[variant].replace(rounding="stochastic") if variant == "nvfp4_rht" else VARIANTS[variant]

    check_copies(gpu, name, Request(scheme, scheme, row_sum="float32", seed=1), [(135, 272), (3, 138)])


@thorough
@every_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["layer norm", "gelu backward"])
def test_other_types_on_every_chip(gpu, name, dtype):
    check_copies(gpu, name, Request("fp8", "mxfp4", plain=True), [(135, 272)], dtype)


@thorough
@one_gpu
def test_delayed_scaling_records_the_amax_of_the_result(gpu):
    def step(x, state):
        return fused.activation(x, "relu", Request("fp8", delayed=state)).rowwise, state

    x = torch.randn(135, 272)
    (q, ours), (expected, theirs) = (
        call(x, nybble.DelayedScale(torch.ones(1), torch.zeros(2))) for call in (lambda *a: gpu.run(step, *a), step)
    )

    assert_same_quantized(q, expected)
    assert_same(ours.history, theirs.history)


@one_gpu
@pytest.mark.parametrize(
    ("name", "clamp"), [("silu", CLAMP), ("gelu", None), *(pytest.param(n, None, marks=thorough) for n in FUNCTIONS)]
)
def test_activations_match_the_cpu_up_to_their_limits(gpu, name, clamp):
    a = torch.cat([torch.linspace(-12, 12, 251), torch.tensor([math.inf, -math.inf, math.nan, 1e30, -1e30])])
    x, grad = torch.cat([a, torch.randn(256)]), torch.randn(256)

    actual = run(gpu, fused.activation_backward, grad, x, name, gated=True, clamp=clamp).plain

    assert_close(actual, fused.activation_backward(grad, x, name, gated=True, clamp=clamp).plain)


def both_passes(x, weight, bias, grad, other, kind):
    settings = {"kind": kind, "zero_centered_gamma": bias is None}
    outputs, statistics = fused.norm(x, weight, bias, **settings)
    more = {"extra_grad_output": other, "residual_grad": other}
    return outputs.plain, statistics, *fused.norm_backward(grad, x, statistics, weight, bias, **settings, **more)


@one_gpu
@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("layer", (9, 2056)),
        ("rms", (133, 100)),
        *(pytest.param(*case, marks=thorough) for case in [("l2", (70, 512)), ("layer", (5, 12301)), ("rms", (1, 1))]),
    ],
)
def test_both_passes_of_a_norm_match_the_cpu(gpu, kind, shape):
    x, grad, other = (torch.randn(3, *shape) + 0.5).bfloat16()
    weight, bias = torch.randn(2, shape[1])
    arguments = (x, weight, bias, grad, None, kind) if kind == "layer" else (x, weight, None, grad, other, kind)

    for actual, expected in zip(gpu.run(both_passes, *arguments), both_passes(*arguments), strict=True):
        assert (actual is None) == (expected is None)
        if expected is not None:
            assert_close(actual, expected, noise=5e-5)


@thorough
@one_gpu
def test_alignment_changes_no_bit_of_a_norm(gpu):
    x, grad = torch.randn(2, 7, 265).bfloat16()[..., 1:]
    weight, bias = torch.randn(2, 264)

    shifted, aligned = (gpu.run(both_passes, t, weight, bias, grad.clone(), None, "layer") for t in (x, x.contiguous()))

    assert all(map(torch.equal, shifted, aligned))


@one_gpu
@pytest.mark.parametrize("rows", [40, 4100])
def test_a_row_sum_has_the_same_bits_fused_or_not(gpu, rows):
    x, request = torch.randn(8, rows).T, Request("mxfp8", row_sum=torch.float32)

    apart, together = (gpu.run(lambda y: fused.quantize(y, request).row_sum, y) for y in (x, x.contiguous()))

    assert_same(apart, together)
    torch.testing.assert_close(apart, x.double().sum(0).float(), atol=1e-4, rtol=1e-5)
