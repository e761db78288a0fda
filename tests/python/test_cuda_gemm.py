"""Every route against float64, with unequal sides and unequal scales."""

import itertools
import math

import pytest
import torch
from gpus import counter, counter_at, emulated_gpus, every_gpu, one_gpu
from layers import decoded_operands, every_recipe, run, without_noise
from support import VARIANTS, assert_product, values_of, whole_runs

import nybble
import nybble.pytorch as te
from nybble import _core, recipe
from nybble.pytorch.functional.buffer_sizes import columnwise_nbytes

thorough = pytest.mark.thorough
ALIGNED, RAGGED = (144, 384, 272), (37, 300, 139)


def uneven(rows, cols):
    return (torch.randn(rows, cols) * torch.randn(rows, 1).exp() * (0.5 * torch.randn(cols)).exp()).bfloat16()


def check_layer(gpu, chosen, shape):
    m, k, n = shape
    layer, x, grad = (
        te.Linear(k, n, params_dtype=torch.bfloat16, init_method=lambda w: w.copy_(uneven(n, k))),
        uneven(m, k),
        uneven(m, n),
    )
    bias = torch.nn.init.normal_(layer.bias).detach().clone()
    operands = decoded_operands(chosen, x, layer.weight, grad)

    y, dx, dw, db = gpu.run(run, layer, x, grad, chosen)

    assert_product(y, *operands[0], bias)
    assert_product(dx, *operands[1])
    assert_product(dw, *operands[2])
    assert_product(db[None], torch.ones(1, m), grad.T)


def check_product(gpu, a, w, bias=None, out_dtype=torch.float32, **options):
    result = gpu.run(nybble.linear, a, w, bias, out_dtype=out_dtype, **options)
    assert_product(result, values_of(a), values_of(w), bias)


@every_gpu
@every_recipe
@pytest.mark.parametrize(
    "shape",
    [
        ALIGNED,
        pytest.param(RAGGED, marks=thorough),
        pytest.param((1, 40, 7), marks=thorough),
        pytest.param((24, 72, 40), marks=thorough),
    ],
)
def test_a_layer_matches_the_reference(gpu, make_recipe, shape):
    check_layer(gpu, without_noise(make_recipe), shape)


@one_gpu
@every_recipe
def test_padding_is_ours(gpu, make_recipe):
    check_layer(gpu, without_noise(make_recipe), RAGGED)


OPTIONS = {
    "float32 blocks": recipe.Float8BlockScaling(use_f32_scales=True),
    "square input": recipe.Float8BlockScaling(
        x_block_scaling_dim=2, w_block_scaling_dim=1, fp8_format=recipe.Format.HYBRID
    ),
    "exact rows": recipe.Float8RowScaling(use_power_2_scales=False),
    "fnuz": recipe.Float8CurrentScaling().on("gfx942"),
    "fnuz nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True).on("gfx942"),
    "nvfp4 options": recipe.NVFP4BlockScaling(False, True, row_scaled_activation=True, nvfp4_4over6="all"),
    "square mxfp8": recipe.MXFP8BlockScaling(enable_2d_quantization=True),
    "regrouped": recipe.MXFP4BlockScaling(narrow_cores="regroup"),
    "wide": recipe.Float8BlockScaling(use_f32_scales=True, narrow_cores="never"),
}


@thorough
@every_gpu
@pytest.mark.parametrize("chosen", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("shape", [ALIGNED, RAGGED, (600, 40, 24)])
def test_options_match_the_reference(gpu, chosen, shape):
    check_layer(gpu, chosen, shape)


@every_gpu
def test_our_own_kernel_scales_partial_sums(gpu):
    a, w = nybble.quantize(uneven(150, 300), VARIANTS["fp8_block_f32"]), nybble.quantize(uneven(139, 300), "nvfp4")

    check_product(gpu, a, w, torch.randn(139))


PAIRS = [(name, name) for name in VARIANTS] + [
    ("fp8", "fp8_row"),
    ("fp8_e5m2", "fp8"),
    ("fp8_block", "fp8_block2d"),
    ("mxfp8", "mxfp4"),
    ("mxfp6", "mxfp8_2d"),
    ("nvfp4_rows", "nvfp4_2d"),
    ("nvfp4_rht", "mxfp8"),
    *itertools.product(
        [torch.bfloat16, torch.float32], ["nvfp4", "fp8_row", "fp8_block2d", torch.bfloat16, torch.float16]
    ),
]


@thorough
@every_gpu
@pytest.mark.parametrize("kinds", PAIRS, ids=lambda kinds: "-".join(map(str, kinds)))
def test_operands_in_the_plain_layout(gpu, kinds):
    def operand(kind, rows, depth, across):
        x = uneven(rows, depth)
        if isinstance(kind, str):
            return nybble.quantize(x, VARIANTS[kind], axis="column" if across else "row")
        return x.T.contiguous().T.to(kind) if across else x.to(kind)

    for (m, k, n), across in ((ALIGNED, False), (RAGGED, False), (RAGGED, True)):
        k = whole_runs(k, *(VARIANTS.get(kind) for kind in kinds))
        check_product(gpu, operand(kinds[0], m, k, across), operand(kinds[1], n, k, False))


@one_gpu
@pytest.mark.parametrize("shape", [(0, 32, 8), (4, 0, 8), (4, 32, 0)])
def test_empty_products(gpu, shape):
    m, k, n = shape
    check_product(gpu, nybble.quantize(uneven(m, k), "fp8"), nybble.quantize(uneven(n, k), "fp8"), torch.randn(n))


@every_gpu
def test_regrouping_is_exact_up_to_a_spread_of_14_and_counts_what_it_loses(gpu):
    def product(spread):
        x = torch.tensor([0.5, -1, 1.5, 2, -3, 4, 6, 0]).repeat(16, 8)
        x[:, 32:] *= 2.0**-spread
        picker = nybble.quantize(torch.eye(64), "mxfp4")
        before = gpu.run(nybble.cuda.inexact_elements, gpu.device)
        y = gpu.run(nybble.linear, nybble.quantize(x, "mxfp4"), picker, narrow_cores="regroup")
        return int((y != x).sum()), gpu.run(nybble.cuda.inexact_elements, gpu.device) - before

    assert product(14) == (0, 0)
    assert product(15) == ((128, 128) if gpu.capability in (89, 90) else (0, 0))


@thorough
@every_gpu
@pytest.mark.parametrize(
    "chosen", [*(kind() for kind in recipe.RECIPES.values()), *OPTIONS.values()], ids=lambda r: r.base
)
def test_a_nan_reaches_every_product(gpu, chosen):
    x, grad = uneven(40, 72), uneven(40, 24)
    x[3, 70] = grad[5, 2] = math.nan

    y, dx, dw, _ = gpu.run(run, te.Linear(72, 24, params_dtype=torch.bfloat16), x, grad, chosen)

    assert all(part.isnan().all() for part in (y[3], dx[5], dw[2], dw[:, 70]))


@pytest.mark.parametrize(
    ("name", "routes"),
    {
        "fp8_delayed": ["bf16", "fp8", "fp8", "fp8", "fp8"],
        "fp8_row": ["bf16", "fp8", "fp8 rows", "mxfp8", "mxfp8"],
        "fp8_block": ["bf16", "bf16", "fp8 blocks", "mxfp8", "mxfp8"],
        "mxfp8": ["bf16", "bf16", "bf16", "mxfp8", "mxfp8"],
        "mxfp4": ["bf16", "bf16", "bf16", "mxfp8", "mxfp8"],
        "nvfp4": ["bf16", "bf16", "bf16", "nvfp4", "nvfp4"],
        "float32 blocks": ["bf16 scaled", "bf16 scaled", "fp8 blocks", "bf16 scaled", "bf16 scaled"],
        "regrouped": ["bf16", "fp8 regrouped", "fp8 regrouped", "mxfp8", "mxfp8"],
        "fnuz": ["bf16"] * 5,
    }.items(),
)
def test_each_chip_takes_the_narrowest_exact_route(name, routes):
    if nybble.cuda.libraries()[2].version in ("12.6", "12.8"):
        pytest.skip("these are the routes of cuBLAS 12.9 and later")
    chosen = OPTIONS.get(name) or recipe.RECIPES[name]()

    assert [nybble.cuda.routes(chosen, chip) for chip in (80, 89, 90, 100, 120)] == [(route,) * 3 for route in routes]


@emulated_gpus
@every_recipe
def test_cublaslt_takes_the_route_that_is_announced(gpu, make_recipe):
    chosen = without_noise(make_recipe)
    before = counter("narrow products").value

    check_layer(gpu, chosen, ALIGNED)

    assert counter("narrow products").value - before == 3 * (nybble.cuda.routes(chosen, gpu.capability)[0] != "bf16")


@emulated_gpus
@pytest.mark.parametrize(
    ("refusal", "how", "tokens"),
    [("refuse narrow", 1, 48), ("refuse narrow late", 1, 112), ("refuse narrow late", 2, 144)],
)
def test_a_refusal_by_cublaslt_falls_back_to_an_exact_route(gpu, refusal, how, tokens):
    with counter_at(refusal, how):
        check_layer(gpu, recipe.Float8CurrentScaling(), (tokens, 96, 80))  # shapes that no other test has cached


@one_gpu
@pytest.mark.parametrize(
    "name",
    [name if name in ("fp8", "nvfp4_2d", "fp8_block2d") else pytest.param(name, marks=thorough) for name in VARIANTS],
)
def test_a_packed_buffer_has_the_size_that_the_compiler_is_told(gpu, name):
    scheme = VARIANTS[name]
    table = _core.Recipe([scheme.native] * 6, None)
    for shape in [(1, 1), (0, 5), (300, 131)]:
        _, buffer = gpu.run(lambda w: _core.quantize_weight(table, w, 0, None, None), torch.ones(shape).bfloat16())
        assert len(buffer) == columnwise_nbytes(scheme, *shape, packed=True)
