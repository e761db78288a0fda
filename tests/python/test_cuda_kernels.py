"""GPU kernels against the CPU's bits. These come first on a GPU: they compare each instruction with its model."""

import math

import pytest
import torch
from gpus import every_gpu, one_gpu
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized

import nybble

thorough = pytest.mark.thorough
QUICK_VARIANTS = ("nvfp4_rht", "nvfp4_46_2d", "nvfp4_rows", "fp4_block_f32", "mxfp8_fnuz")


def awkward(dtype):
    """Ragged, over several tiles, with zeros, ties, tiny values and rows and columns of every size."""
    x = torch.randn(261, 264) * torch.randn(261, 1).exp() * torch.randn(264).exp()
    x[3], x[:, 7], x[140:160, 130:170] = 0, -0.0, 0
    x[200] *= 1e-38
    x[201:205] = (x[201:205] * 4).round() / 4
    return x.to(dtype)


def assert_cpu_bits(gpu, x, scheme):
    expected = nybble.quantize_both(x, scheme, seed=5)
    for actual, wanted in zip(gpu.run(nybble.quantize_both, x, scheme, seed=5), expected, strict=True):
        assert_same_quantized(actual, wanted)
        assert_same(gpu.run(nybble.QuantizedTensor.dequantize, wanted), wanted.dequantize())


@every_gpu
@pytest.mark.parametrize("format", ["e4m3", "e5m2", "e2m1"])
def test_conversion_instructions_match_their_models_on_every_bfloat16(gpu, format):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).view(-1, 8)
    largest = {"e4m3": 448, "e5m2": 57344, "e2m1": 6}[format]
    x = torch.cat([values.nan_to_num().clamp(-largest, largest), torch.full_like(values, largest)], 1).view(512, -1)

    q = gpu.run(nybble.quantize, x, nybble.Scheme(format))

    assert_same_quantized(q, nybble.quantize(x, nybble.Scheme(format)))
    assert_same(gpu.run(nybble.QuantizedTensor.dequantize, q, torch.float16), q.dequantize(torch.float16))


@one_gpu
@pytest.mark.parametrize("name", [*nybble.SCHEMES, *QUICK_VARIANTS])
def test_quantize_has_the_cpus_bits(gpu, name):
    x = awkward(torch.bfloat16)
    assert_cpu_bits(gpu, x, VARIANTS[name])
    assert_cpu_bits(gpu, x.T[:131, 1:], VARIANTS[name])

    x[5, 9], x[150, 263], x[260, 0] = math.nan, -math.inf, math.inf
    assert_cpu_bits(gpu, x, VARIANTS[name])


@thorough
@every_gpu
@pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_variant_and_type_has_the_cpus_bits(gpu, scheme, dtype):
    assert_cpu_bits(gpu, awkward(dtype), scheme)
    assert_cpu_bits(gpu, awkward(dtype).view(3, 87, 264)[:, :, ::2], scheme)


@one_gpu
@pytest.mark.parametrize(
    "name", ["nvfp4_rht", *(pytest.param(name, marks=thorough) for name in ("fp8", "mxfp8_fnuz", "mxfp6", "nvfp4_2d"))]
)
def test_stochastic_rounding_has_the_cpus_bits(gpu, name):
    scheme = VARIANTS[name].replace(rounding="stochastic")

    assert_cpu_bits(gpu, awkward(torch.float32), scheme)
    assert_cpu_bits(gpu, awkward(torch.float32).view(3, 87, 264), scheme)


@one_gpu
@pytest.mark.parametrize(("length", "algorithm"), [(1, "max"), (3, "most_recent"), (700, "max")])
def test_delayed_scaling_has_the_cpus_bits(gpu, length, algorithm):
    def step(x, state):
        q = nybble.quantize(x, "fp8", delayed=state)
        state.update("e4m3", algorithm=algorithm, margin=1)
        return q, state

    history = torch.rand(length) * (torch.arange(length) > 0)
    on_cpu, on_gpu = (nybble.DelayedScale(torch.ones(1), history.clone()) for _ in range(2))
    for size in (1, 0, 1e3, math.inf, 1e-3, math.nan, 1):
        x = awkward(torch.bfloat16) * (size if math.isfinite(size) else 1)
        x[130, 130] = size
        (actual, on_gpu), (expected, _) = gpu.run(step, x, on_gpu), step(x, on_cpu)

        assert_same_quantized(actual, expected)
        assert_same(on_gpu.history, on_cpu.history)
        assert_same(on_gpu.multiplier, on_cpu.multiplier)


@one_gpu
@pytest.mark.parametrize(
    "format", [name if name in ("e4m3", "e2m1") else pytest.param(name, marks=thorough) for name in nybble.FORMATS]
)
def test_bare_casts_have_the_cpus_bits(gpu, format):
    x = awkward(torch.float16).view(9, 29, 264).permute(2, 0, 1).clamp(-6e4, 6e4)
    codes = nybble.encode(x, format)

    assert_same(gpu.run(nybble.encode, x, format), codes)
    assert_same(gpu.run(nybble.decode, codes, format), nybble.decode(codes, format))
    if format == "e2m1":
        with pytest.raises(ValueError, match="has neither"):
            gpu.run(nybble.encode, x / 0, format)
        with pytest.raises(ValueError, match="above 15"):
            gpu.run(nybble.decode, codes + 9, format)


@one_gpu
@pytest.mark.parametrize("name", ["nvfp4_rows", "mxfp8"])
def test_transposition_amax_and_global_scale(gpu, name):
    x = awkward(torch.bfloat16).view(3, 87, 264)[..., :263]
    q = nybble.quantize(x, VARIANTS[name])

    transposed, amax, global_scale = gpu.run(lambda q, x: (q.T, nybble.amax(x), q.global_scale), q, x)

    assert_same_quantized(transposed, q.T)
    assert_same(amax, nybble.amax(x))
    assert global_scale is None if q.global_scale is None else torch.equal(global_scale, q.global_scale)
