"""`jit.function` on a GPU gives the CPU's bits."""

import pytest
import torch
from gpus import every_gpu, moved, one_gpu
from support import VARIANTS, assert_same, assert_same_quantized
from traced import FORMATS, NAMES, every_bfloat16, every_operation, every_rounding, gated, mish

import nybble
from nybble import fused, jit

thorough = pytest.mark.thorough


@one_gpu
def test_a_plain_result_of_broadcast_arguments(gpu):
    for cols in (64, 37):
        x, gate = torch.randn(3, 21, cols, dtype=torch.bfloat16), torch.randn(3, 1, cols)

        assert_same(gpu.run(gated, x, gate), gated(x, gate))


@one_gpu
def test_a_quantized_result_of_a_quantized_argument(gpu):
    for shape in [(135, 272), (3, 139)]:
        q = nybble.quantize(3 * torch.randn(shape), "nvfp4")

        assert_same_quantized(gpu.run(mish, q, out_scheme="mxfp8"), mish(q, out_scheme="mxfp8"))


@one_gpu
@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=thorough)])
@pytest.mark.parametrize("rows", [80, pytest.param(2, marks=thorough)])
def test_a_products_epilogue(gpu, backward, rows):
    a, b = (torch.randint(-2, 3, shape).bfloat16() / 2 for shape in [(rows, 32), (48, 32)])  # exact in any order
    b = nybble.quantize(b, "mxfp4") if rows == 2 else b

    def product(a, b, aux):
        return nybble.matmul(a, b, transpose_b=True, activation=mish, aux=aux if backward else None, backward=backward)

    aux = torch.randn(rows, 48)
    assert_same(gpu.run(product, a, b, aux), product(a, b, aux))


@thorough
@every_gpu
@pytest.mark.parametrize(("function", "count"), [(every_operation, len(NAMES)), (every_rounding, len(FORMATS))])
def test_every_operation(gpu, function, count):
    x = torch.cat([every_bfloat16()[::16], 3 * torch.randn(2000)])
    arguments = x, x[torch.randperm(len(x))], torch.arange(count).float()[:, None]

    assert_same(gpu.run(function, *arguments), function(*arguments))


@thorough
@one_gpu
@pytest.mark.parametrize("variant", ["fp8", "fp8_row", "fp8_block2d", "mxfp6", "nvfp4_rows", "nvfp4_rht"])
def test_schemes_in_and_out(gpu, variant):
    for shape in [(130, 144), (5, 77)]:
        x, q = torch.randn(shape[::-1]).half().T, nybble.quantize(torch.randn(shape), VARIANTS[variant])

        assert_same_quantized(gpu.run(gated, x, q, out_scheme=q.scheme), gated(x, q, out_scheme=q.scheme))


@thorough
@one_gpu
@pytest.mark.parametrize("half", [35, 136])
def test_the_backward_pass_of_a_gate(gpu, half):
    def backward(grad, x):
        return tuple(fused.activation_backward(grad, x, gated, fused.Request("mxfp8", "mxfp8"), gated=True)[1:3])

    arguments = torch.randn(70, half), torch.randn(70, 2 * half)

    for actual, expected in zip(gpu.run(backward, *arguments), backward(*arguments), strict=True):
        assert_same_quantized(actual, expected)


@thorough
@one_gpu
@pytest.mark.parametrize("flag", ["debug", "lineinfo"])
def test_gradients_with_debug_information(gpu, flag):
    function, x = jit.function(lambda x: x * x, **{flag: True}), torch.randn(100)

    with gpu.active():
        there = moved(x, gpu.device).requires_grad_()
        assert_same(torch.autograd.grad(function(there), there, torch.ones_like(there))[0], 2 * x)


@thorough
@one_gpu
@pytest.mark.parametrize("flag", ["debug", "lineinfo"])
def test_any_path_survives_nvrtcs_line_table(gpu, flag):
    names = {}
    exec(compile("def f(x):\n    return x * x + 3", '/a "quoted" \\ folder/na\u00efve\n.py', "exec"), names)
    x = torch.randn(100)

    assert_same(gpu.run(jit.function(names["f"], **{flag: True}), x), x * x + 3)
