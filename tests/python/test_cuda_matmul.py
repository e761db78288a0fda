"""What is particular to `matmul` on a GPU. `--device` runs all of test_matmul.py there too."""

import math

import pytest
import torch
import torch.nn.functional as F
from gpus import counter, emulated_gpus, one_gpu
from support import VARIANTS, assert_product, values_of

import nybble
from nybble import tuning

thorough = pytest.mark.thorough
BOUNDS = {"bf16": 2**-7, "tf32": 2**-10, "bf16x3": 2**-15, "tf32x3": 2**-21, "bf16x6": 2**-24}


def counted(name, work):
    before = counter(name).value
    result = work()
    return result, counter(name).value - before


@one_gpu
@pytest.mark.parametrize("precision", ["bf16x3", *(pytest.param(p, marks=thorough) for p in BOUNDS if p != "bf16x3")])
def test_a_precision_meets_its_bound_on_tensor_cores(gpu, precision):
    a, b = torch.randn(2, 20, 37), torch.randn(2, 37, 24)

    if gpu.is_emulated:
        y, strict_products = counted("float32 products", lambda: gpu.run(nybble.matmul, a, b, precision=precision))
        assert strict_products == 0
    else:
        y = gpu.run(nybble.matmul, a, b, precision=precision)

    size = a.abs().double() @ b.abs().double()
    assert ((y - a.double() @ b.double()).abs() <= (1.01 * BOUNDS[precision] + 37 * 2.0**-23) * size).all()


@one_gpu
def test_an_epilogue_matches_the_cpu(gpu):
    def run(a, b, c, bias):
        aux, amax, bias_grad = torch.empty_like(c), c.new_empty(1), torch.empty_like(bias)
        options = {"alpha": 0.5, "c": c, "beta": 2, "bias": bias, "activation": "gelu"}
        return nybble.matmul(a, b, aux=aux, amax=amax, bias_grad=bias_grad, **options), aux, amax, bias_grad

    arguments = torch.randn(3, 19, 40), torch.randn(3, 40, 21), torch.randn(3, 19, 21), torch.randn(3, 21)

    torch.testing.assert_close(gpu.run(run, *arguments), run(*arguments), atol=1e-4, rtol=1e-5)


@emulated_gpus
def test_cublaslt_takes_a_whole_batch_and_its_epilogue_in_one_call(gpu):
    a, b, c, bias = (torch.randn(shape).bfloat16() for shape in ((5, 16, 32), (5, 32, 24), (5, 16, 24), (24,)))
    expected = F.gelu(0.5 * a.double() @ b.double() + 2 * c.double() + bias, approximate="tanh")
    launches = counter("launches").value

    options = {"alpha": 0.5, "c": c, "beta": 2, "bias": bias, "activation": "gelu_tanh", "out": c}
    y, products = counted("wide products", lambda: gpu.run(nybble.matmul, a, b, **options))

    assert (products, counter("launches").value) == (1, launches)
    torch.testing.assert_close(y, expected.bfloat16())


def few_token_cases():
    quick = {("mxfp4", "fragments"), ("nvfp4", "lanes"), ("fp8_block_f32", "fragments")}
    for name in VARIANTS.keys() - {"nvfp4_rht"}:
        for kernel in ("fragments", "lanes"):
            yield pytest.param(name, kernel, marks=() if (name, kernel) in quick else thorough)


@one_gpu
@pytest.mark.parametrize(("name", "kernel"), sorted(few_token_cases(), key=lambda case: case.values))
def test_a_few_tokens_read_packed_weights(gpu, name, kernel):
    tokens, dtype = (11, torch.bfloat16) if kernel == "fragments" else (3, torch.float32)
    x, bias = torch.randn(tokens, 1184).to(dtype), torch.randn(21)
    w = nybble.quantize(torch.randn(21, 1184) * torch.randn(1184 // 16).exp().repeat_interleave(16), VARIANTS[name])

    y = gpu.run(nybble.linear, x, w, bias, out_dtype=torch.float32)

    assert gpu.run(tuning.explain, x, w, transpose_b=True).solution == kernel
    assert_product(y, x, values_of(w), bias)


@one_gpu
@thorough
@pytest.mark.parametrize("tokens", [1, 16, 64])
def test_wide_blocks_of_lines_and_quantized_tokens_work(gpu, tokens):
    x, w = nybble.quantize(torch.randn(tokens, 64), "nvfp4"), nybble.quantize(torch.randn(8200, 64), "nvfp4")
    w.scales[77, 3] = 0x7F

    y = gpu.run(nybble.linear, x, w, narrow_cores="never")

    assert (y.isnan() == (torch.arange(8200) == 77)).all()
    assert_product(y[:, 78:], values_of(x), values_of(w)[78:])


@one_gpu
@pytest.mark.parametrize("activation", [None, pytest.param("silu", marks=thorough)])
def test_experts_share_one_launch(gpu, activation):
    sizes = [2, 0, 9, 1]
    x, bias = torch.randn(sum(sizes), 96).bfloat16(), torch.randn(4, 24)
    w = nybble.quantize(torch.randn(4, 24, 96), nybble.scheme("nvfp4", global_scope="row"))

    def run(x, w, bias):
        options = {"group_sizes": sizes, "activation": activation, "out_dtype": torch.float32}
        return nybble.matmul(x, w, transpose_b=True, bias=bias, **options)

    launches = counter("launches").value if gpu.is_emulated else math.nan
    y = gpu.run(run, x, w, bias)

    assert activation or not gpu.is_emulated or counter("launches").value == launches + 1
    torch.testing.assert_close(y, run(x, w, bias), atol=1e-4, rtol=1e-5)


@one_gpu
def test_a_cublaslt_algorithm_is_tuned_stored_and_used(gpu, tmp_path):
    problem = {"m": 16, "n": 24, "k": 32, "device": "cuda"} | {f"{x}_dtype": "bfloat16" for x in ("a", "b", "out")}
    a, b = torch.randn(16, 32).bfloat16(), torch.randn(32, 24).bfloat16()

    result = tuning.tune(problem, seconds=0, rotating_bytes=0, gpu=gpu.index)
    last = result.timings[-1]
    tuning.save(tmp_path / "records", tuning.Record(result.problem, last.solution), gpu=gpu.index)
    try:
        tuning.load(tmp_path / "records")
        explanation, y = gpu.run(tuning.explain, a, b), gpu.run(nybble.matmul, a, b)
    finally:
        tuning.unload()

    assert not any(timing.failure for timing in result.timings)
    assert (explanation.origin, explanation.solution) == ("tuned", last.solution)
    assert not gpu.is_emulated or counter("algorithm").value == 2
    assert_product(y, a, b.T)
    with pytest.raises(nybble.ArgumentError, match="is for cuBLASLt 1, but"):
        gpu.run(nybble.matmul, a, b, solution="cublaslt,version=1,algorithm=0")
