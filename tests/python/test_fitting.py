import math

import numpy as np
import pytest
import torch
from gpus import one_gpu
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized, threads

import nybble
from nybble.fitting import fit, recode
from nybble.pytorch.ptq.gptq import error_feedback

PLAIN = {name: scheme for name, scheme in VARIANTS.items() if not scheme.hadamard}
SEARCHABLE = {name: scheme for name, scheme in PLAIN.items() if scheme.scale_format != "float32"}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def weight(rows=70, cols=203, dtype=torch.float32):
    x = torch.randn(rows, cols) * torch.randn(rows, 1).exp()
    x[3], x[10:30, 32:70] = 0, -0.0
    return x.to(dtype)


def correlated_inputs(cols):
    return torch.randn(600, 12) @ torch.randn(12, cols) + torch.randn(600, cols) * torch.rand(cols)


def block_errors(q, x, importance=1.0):
    across, along = q.scheme.block
    errors = ((q.dequantize().double() - x.double()) ** 2 * importance)[None]
    return torch.nn.functional.avg_pool2d(errors, (across, along), ceil_mode=True, divisor_override=1)[0]


@pytest.mark.parametrize("scheme", PLAIN.values(), ids=PLAIN)
def test_without_a_search_it_is_the_quantizer(scheme):
    x = weight(dtype=torch.bfloat16)
    assert_same_quantized(fit(x, scheme, search=False), nybble.quantize(x, scheme))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("scheme", SEARCHABLE.values(), ids=SEARCHABLE)
def test_a_search_makes_no_block_worse(scheme, weighted):
    x, importance = weight(), torch.rand(203) ** 4 if weighted else None

    searched = fit(x, scheme, search=True, importance=importance)

    weights = importance if weighted else 1.0
    before, after = block_errors(nybble.quantize(x, scheme), x, weights), block_errors(searched, x, weights)
    assert (after <= before * 1.001).all()
    assert scheme.format != "e2m1" or after.sum() < before.sum()


@pytest.mark.parametrize(("name", "gain"), [("nvfp4", 0.26), ("mxfp4", 0.05)])
def test_a_search_is_as_good_as_trying_every_scale(name, gain):
    x = torch.randn(16, 512)
    q = fit(x, name)
    codes = torch.arange(1, 127) if name == "nvfp4" else torch.arange(115, 135)
    scales = nybble.decode(codes.byte(), q.scheme.scale_format).double() * (q.global_scale or 1)
    blocks = x.abs().double().view(-1, 1, q.scheme.block[1], 1)
    least = ((blocks - scales.view(-1, 1, 1) * E2M1) ** 2).amin(-1).sum(-1).amin(-1).sum()

    error = block_errors(q, x).sum()

    assert least * 0.9999 <= error <= least * 1.002
    assert error < block_errors(nybble.quantize(x, name), x).sum() * (1 - gain)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "nvfp4_2d", "mxfp6_e3m2", "nvfp4_rows"])
def test_instruction_sets_threads_strides_and_types_change_no_bit(name):
    x, importance = weight(300, 203, torch.bfloat16), torch.rand(203)
    inputs = correlated_inputs(203)
    feedback = error_feedback(inputs.T @ inputs)

    def both(x):
        q = fit(x, VARIANTS[name], search=True, importance=importance)
        return q, recode(x, q, **feedback._asdict())

    expected, before = both(x), nybble.cpu.target()
    try:
        for count, target in enumerate(nybble.cpu.targets(), 1):
            nybble.cpu.set_target(target)
            with threads(count):
                for source in (x, x.float().T.contiguous().T):
                    for actual, wanted in zip(both(source), expected, strict=True):
                        assert_same_quantized(actual, wanted)
    finally:
        nybble.cpu.set_target(before)


@one_gpu
def test_a_gpu_gets_the_cpus_bits(gpu):
    def both(x, importance, factors):
        q = fit(x.T, "nvfp4", importance=importance, shared_amax=90.0)
        return q, recode(x.T, q, factors=factors)

    arguments = weight(40, 33), torch.rand(40), torch.randn(40, 40) / 9
    for actual, expected in zip(gpu.run(both, *arguments), both(*arguments), strict=True):
        assert_same_quantized(actual, expected)


@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_torchao", "fp8"])
def test_parts_with_a_shared_amax_have_the_codes_of_the_whole(name):
    whole = weight()
    parts = [fit(part, VARIANTS[name], shared_amax=whole.abs().max().item()) for part in whole.split(32)]
    assert_same(torch.cat([part.dequantize() for part in parts]), fit(whole, VARIANTS[name]).dequantize())
    assert_same_quantized(fit(whole, VARIANTS[name], shared_amax=1e-3), fit(whole, VARIANTS[name]))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["fp8", "fp8_row", "fp8_block_f32", "fp8_block2d"])
@pytest.mark.parametrize("size", [1.0, 1e-6])
def test_scales_fit_a_narrower_type_and_the_codes_are_made_under_them(name, dtype, size):
    x = weight(dtype=dtype) * size

    q = fit(x, VARIANTS[name], scale_dtype=dtype)

    assert_same(q.scales.to(dtype).float(), q.scales)
    assert (q.scales >= nybble.quantize(x, VARIANTS[name]).scales).all()
    errors = [(each.dequantize() - x).norm() for each in (q, recode(x, q))]
    assert errors[0] <= errors[1] * 1.0001


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("scheme", PLAIN.values(), ids=PLAIN)
def test_a_nan_never_comes_out_finite(scheme, poison):
    x = weight()
    x[5, 202] = poison
    options = {"scale_dtype": torch.float16} if scheme.scale_format == "float32" else {"search": True}

    assert not fit(x, scheme, **options).dequantize()[5, 202].isfinite()
    with pytest.raises(ValueError, match="x holds a NaN or an Inf"):
        recode(x, nybble.quantize(weight(), scheme))


@pytest.mark.parametrize("size", [0.0, 1e-37, 1e-20, 1e30])
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_a_search_copes_with_any_magnitude(name, size):
    x = torch.randn(2, 4, 64) * size
    errors = [(q.dequantize().double() - x).norm() for q in (fit(x, name), nybble.quantize(x, name))]
    assert errors[0] <= errors[1]
    assert fit(x[:, :0], name).dequantize().shape == (2, 0, 64)


@pytest.mark.parametrize("name", ["mxfp4", "mxfp6", "mxfp8_2d", "mxfp8_fnuz", "fp8_block", "fp8_e5m2"])
def test_given_its_own_scales_a_matrix_gets_its_own_codes(name):
    x = weight()
    q = nybble.quantize(x, VARIANTS[name])
    assert_same_quantized(recode(x, q), q)


def test_error_feedback_is_gptq_as_its_paper_gives_it():
    w, inputs = torch.randn(70, 96), correlated_inputs(96)
    q, hessian = fit(w, "nvfp4"), inputs.T @ inputs
    feedback = error_feedback(hessian)

    result = recode(w, q, **feedback._asdict()).dequantize()

    order = hessian.diagonal().argsort(descending=True)
    damped = hessian.double()[order][:, order] + 0.01 * hessian.diagonal().mean() * torch.eye(96)
    upper = torch.linalg.cholesky(torch.linalg.inv(damped), upper=True)
    scales = (nybble.decode(q.scales, "e4m3").double() * q.global_scale).repeat_interleave(16, 1)[:, order]
    work = w.double()[:, order]
    for j in range(96):
        rounded = E2M1[(work[:, j, None].abs() / scales[:, j, None] - E2M1).abs().argmin(1)]
        error = work[:, j] - rounded * scales[:, j] * work[:, j].sign()
        work[:, j:] -= (error / upper[j, j]).outer(upper[j, j:])
    assert torch.isclose(result[:, order].double(), work, atol=1e-4).all(1).sum() >= 68  # a near tie may go either way
    assert (inputs @ (result - w).T).norm() < 0.5 * (inputs @ (q.dequantize() - w).T).norm()


def test_numpy_arrays_give_numpy_arrays():
    x = weight()
    q = recode(x.cpu().numpy(), fit(x.cpu().numpy(), "nvfp4"))
    assert isinstance(q.data, np.ndarray)
    assert_same_quantized(q, recode(x, fit(x, "nvfp4")))


@pytest.mark.parametrize(
    ("scheme", "options", "message"),
    [
        ("fp8_row", {"search": True}, "search needs e8m0 or e4m3 scales"),
        ("nvfp4", {"search": False, "importance": torch.ones(32)}, "only search reads it"),
        ("nvfp4", {"importance": torch.ones(31)}, "importance has shape"),
        ("nvfp4", {"importance": -torch.ones(32)}, "importance holds -1"),
        ("nvfp4", {"shared_amax": math.inf}, "shared_amax is inf"),
        ("mxfp4", {"shared_amax": 1.0}, "no scale that spans the tensor"),
        ("mxfp4", {"scale_dtype": "bfloat16"}, "scales are not float32"),
        (VARIANTS["nvfp4_rht"], {}, "a Hadamard transform"),
    ],
)
@pytest.mark.cpu_only
def test_an_option_without_a_use_is_refused(scheme, options, message):
    with pytest.raises(ValueError, match=message):
        fit(torch.ones(2, 32), scheme, **options)


def test_bad_feedback_is_refused():
    x = torch.ones(2, 4)
    q = nybble.quantize(x, "mxfp4")
    for order in ([0, 1, 2], [0, 1, 2, 2], [0, 1, 2, 4], [0, 1, 2, -1]):
        with pytest.raises(ValueError, match="each of the 4 columns once"):
            recode(x, q, factors=torch.zeros(4, 4), order=order)
    with pytest.raises(ValueError, match="factors has shape"):
        recode(x, q, factors=torch.zeros(2, 8))
    with pytest.raises(ValueError, match="factors holds a NaN"):
        recode(x, q, factors=torch.full((4, 4), math.nan))
    with pytest.raises(ValueError, match="of the shape of like"):
        recode(x[:1], q)
