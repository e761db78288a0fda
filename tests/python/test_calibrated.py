"""Quantizing under a scale that was fixed beforehand."""

import math

import pytest
import torch
from checkpoints import nvfp4, static_fp8
from gpus import every_gpu
from support import assert_same_quantized

import nybble
from nybble.ops import quantize_calibrated

SCHEMES = {
    "fp8": nybble.scheme("fp8"),
    "fp8_row": nybble.scheme("fp8_row"),
    "nvfp4": nybble.scheme("nvfp4"),
    "nvfp4_rows": nybble.scheme("nvfp4", global_scope="row"),
}


def problem(name, shape, dtype=torch.float32):
    """Rows from far below the calibrated range, where block scales are subnormal or zero, to far above it."""
    x = torch.randn(shape) * 2.0 ** torch.linspace(-18, 14, shape[-2])[:, None]
    return x.to(dtype), 2.0 ** torch.randint(-4, 2, shape[:-1] if "row" in name else ())


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("form", ["multiplier", "divisor", "amax"])
@pytest.mark.parametrize("shape", [(70, 208), (2, 33, 4112)])
def test_values_follow_the_definition(target, name, form, shape):
    x, scale = problem(name, shape)
    given = {"multiplier": scale, "divisor": 1 / scale, "amax": scale * (448 if "fp8" in name else 2688)}[form]

    q = quantize_calibrated(x, SCHEMES[name], given, form)

    expected = static_fp8(x, scale[..., None]) if "fp8" in name else nvfp4(x, scale[..., None])[2]
    assert (~torch.isclose(q.dequantize(), expected, rtol=1e-6, atol=0)).sum() <= 2  # near ties


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_what_is_not_finite_spoils_only_its_own_element_or_block(target, name, poison, dtype):
    x, scale = problem(name, (5, 40), dtype)
    x[1, 39] = poison

    spoilt = quantize_calibrated(x, SCHEMES[name], scale).dequantize().isnan()

    assert spoilt[1, 39]
    assert spoilt.sum() == (1 if "fp8" in name else 8)


@every_gpu
@pytest.mark.parametrize("name", SCHEMES)
def test_a_gpu_gives_the_cpus_bits(gpu, name):
    x, scale = problem(name, (2, 133, 200), torch.bfloat16)
    x[0, 5, 9], x[1, 130, 199] = math.nan, -math.inf
    arguments = x, SCHEMES[name], scale * 1.3, "divisor" if name == "nvfp4" else "multiplier"

    assert_same_quantized(gpu.run(quantize_calibrated, *arguments), quantize_calibrated(*arguments))


def test_what_does_not_fit_is_refused():
    x = torch.ones(3, 32)
    with pytest.raises(nybble.ArgumentError, match="calibrated scale needs"):
        quantize_calibrated(x, "mxfp4", torch.ones(1))
    with pytest.raises(nybble.NybbleError, match="calibrated"):
        quantize_calibrated(x, "fp8_row", torch.ones(2))
    with pytest.raises(nybble.ArgumentError, match="form"):
        quantize_calibrated(x, "fp8", torch.ones(1), "inverse")
