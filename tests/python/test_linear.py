import copy
import math
import pickle
import weakref

import pytest
import torch
from layers import assert_matches_reference, decoded_operands, every_recipe, run, without_noise
from support import DTYPES, assert_product, assert_same
from vectors import cases

import nybble.pytorch as te
from nybble import recipe

RECIPES_OF_VECTORS = {
    "current": recipe.Float8CurrentScaling(),
    "delayed": recipe.DelayedScaling(),
    "block": recipe.Float8BlockScaling(),
    "rowwise": recipe.Float8RowScaling(),
    "mxfp8": recipe.MXFP8BlockScaling(),
    "mxfp4": recipe.MXFP4BlockScaling(),
    "nvfp4": recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    "nvfp4_plain": recipe.NVFP4BlockScaling(True, True, True),
}


@cases("linear_*")
def test_reference_vectors(target, case):
    x, w, dy = (case.results[name] for name in ("x", "w", "dy"))
    chosen = RECIPES_OF_VECTORS[case.keys["recipe"]]
    layer = te.Linear(*w.T.shape, bias=False)
    if chosen.delayed():
        x_amax, w_amax, dy_amax = case.results["previous_amax"].tolist()
        layer.weight.data.fill_(w_amax)
        run(layer, torch.full_like(x, x_amax), torch.full_like(dy, dy_amax), chosen)
    layer.weight.data.copy_(w)
    scale = layer.state_dict().get("delayed_scaling.scale", torch.ones(3)).tolist()

    results = run(layer, x, dy, chosen)

    for result, operands, name in zip(
        results, decoded_operands(chosen, x, w, dy, scale), ("y", "dx", "dw"), strict=True
    ):
        assert_product(result, *operands, expected=case.results[name])


@every_recipe
@pytest.mark.parametrize("features", [(40, 7), (64, 64), (1100, 300)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_shape_matches_the_reference(target, make_recipe, features, dtype):
    layer = te.Linear(*features, params_dtype=dtype)
    torch.nn.init.normal_(layer.bias)
    for leading in [(1,), (3,), (17,), (33,), (2, 5), (0,), (2, 600)][: 7 if dtype == torch.bfloat16 else 6]:
        x, grad = (torch.randn(*leading, size, dtype=dtype) for size in features)
        assert_matches_reference(layer, x, grad, without_noise(make_recipe))


@pytest.mark.parametrize(
    "chosen",
    [
        recipe.Float8CurrentScaling(use_power_2_scales=True, fp8_format=recipe.Format.E4M3),
        recipe.DelayedScaling(margin=2, amax_compute_algo="most_recent").on("gfx942"),
        recipe.Float8BlockScaling(use_f32_scales=True, x_block_scaling_dim=2, w_block_scaling_dim=1),
        recipe.Float8BlockScaling(use_f32_scales=True, fp8_format=recipe.Format.HYBRID),
        recipe.MXFP8BlockScaling(enable_2d_quantization=True).on("gfx942"),
        recipe.MXFP4BlockScaling(scale_rule="even"),
        recipe.NVFP4BlockScaling(disable_stochastic_rounding=True, row_scaled_activation=True).on("gfx942"),
        recipe.NVFP4BlockScaling(True, True, True, nvfp4_4over6="all", nvfp4_4over6_err_mode="MSE"),
    ],
    ids=lambda chosen: chosen.base,
)
def test_options_match_the_reference(target, chosen):
    layer = te.Linear(270, 150)
    for _ in range(2):
        assert_matches_reference(layer, torch.randn(600, 270), torch.randn(600, 150), chosen)


@every_recipe
@pytest.mark.parametrize("fill", [None, 0.0, 1e-37])
def test_zero_and_tiny_tensors_give_finite_results(make_recipe, fill):
    x = torch.randn(4, 32) if fill is None else torch.full((4, 32), fill)
    if fill is None:
        x[0], x[1] = 0, 1e-37
    layer = te.Linear(32, 32)

    for _ in range(3):
        assert all(result.isfinite().all() for result in run(layer, x, x, make_recipe()))


@every_recipe
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_gradient_reaches_the_parameters(make_recipe, poison):
    grad = torch.randn(8, 16)
    grad[2, 5] = poison

    _, dx, dw, db = run(te.Linear(32, 16), torch.randn(8, 32), grad, make_recipe())

    assert not dx[2].isfinite().any()
    assert not dw[5].isfinite().any()
    assert not db[5].isfinite()


@every_recipe
def test_strides_change_nothing(make_recipe):
    base = torch.randn(64, 128)
    views = [
        base[:, :32].T,
        base[:32, ::2],
        base.flatten()[1 : 1 + 32 * 64].view(32, 64),
        torch.ones(()).expand(32, 64),
    ]
    layer = te.Linear(64, 64)
    for x, grad in zip(views, reversed(views), strict=True):
        results = []
        for arrange in (lambda t: t, torch.Tensor.contiguous):
            torch.manual_seed(1)
            results.append(run(copy.deepcopy(layer), arrange(x), arrange(grad), make_recipe()))
        for actual, expected in zip(*results, strict=True):
            assert_same(actual, expected)


@every_recipe
def test_only_quantized_copies_are_kept_for_backward(make_recipe):
    layer = te.Linear(256, 128, params_dtype=torch.bfloat16)
    leaf = torch.randn(1024, 256, dtype=torch.bfloat16, requires_grad=True)
    x = leaf + 1
    alive, saved = weakref.ref(x), []

    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        te.autocast(recipe=make_recipe()),
    ):
        y = layer(x)
    del x

    assert alive() is None
    assert y.grad_fn is not None
    allowed = 0.3 if "fp4" in make_recipe.base else 0.55
    assert sum(t.untyped_storage().nbytes() for t in saved) <= allowed * (leaf.nbytes + layer.weight.nbytes)


@every_recipe
@pytest.mark.parametrize("frozen", ["input", "weight", "bias"])
def test_a_frozen_tensor_changes_no_other_gradient(make_recipe, frozen):
    layer, x, grad = te.Linear(40, 24), torch.randn(20, 40), torch.randn(20, 24)
    torch.manual_seed(1)
    expected = run(copy.deepcopy(layer), x, grad, make_recipe())[1:]
    tensors = {"input": x.requires_grad_(), "weight": layer.weight, "bias": layer.bias}
    tensors[frozen].requires_grad_(False)

    torch.manual_seed(1)
    with te.autocast(recipe=make_recipe()):
        y = layer(x)
    y.backward(grad)

    for (name, tensor), wanted in zip(tensors.items(), expected, strict=True):
        assert tensor.grad is None if name == frozen else torch.equal(tensor.grad, wanted)


@every_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_autocast_sets_the_output_type_alone(make_recipe, dtype):
    layer, x, grad = te.Linear(40, 24), torch.randn(20, 40), torch.randn(20, 24).to(dtype)
    expected = run(copy.deepcopy(layer), x, grad.float(), without_noise(make_recipe))

    with torch.autocast(x.device.type, dtype):
        y, *gradients = run(layer, x, grad, without_noise(make_recipe))

    torch.testing.assert_close(y, expected[0].to(dtype), **({} if x.is_cuda else {"rtol": 0, "atol": 0}))
    for actual, wanted in zip(gradients, expected[1:], strict=True):
        assert_same(actual, wanted)


def test_contexts_nest_and_can_be_entered_again():
    layer, x = te.Linear(32, 8), torch.randn(4, 32)
    plain = torch.nn.functional.linear(x, layer.weight, layer.bias)
    outer = te.fp8_autocast(fp8_recipe=recipe.MXFP4BlockScaling())

    with outer:
        coarse = layer(x)
        with te.autocast(enabled=False):
            assert_same(layer(x), plain)
        with te.autocast():
            default = layer(x)
        assert_same(layer(x), coarse)
    with outer:
        assert_same(layer(x), coarse)

    assert_same(layer(x), plain)
    assert_same(default, run(layer, x, plain, te.get_default_recipe())[0])
    assert 0 < (default - plain).norm() < (coarse - plain).norm()


def test_split_parameters_are_quantized_as_one_matrix():
    split = te.Linear(32, 24, parameters_split={"query_": 16, "key": 8}, return_bias=True)
    whole = te.Linear(
        32, 24, bias=False, init_method=lambda w: w.copy_(torch.cat([split.query_weight, split.key_weight]))
    )
    x = torch.randn(4, 32)

    with te.autocast():
        (y, bias), expected = split(x), whole(x)

    assert list(split.state_dict()) == ["query_weight", "key_weight", "query_bias", "key_bias", "_extra_state"]
    assert list(whole.state_dict()) == ["weight", "_extra_state"]
    assert (bias.shape, whole.bias.shape) == ((24,), (0,))
    assert_same(y, expected)


def test_a_meta_layer_is_created_by_reset_parameters():
    layer = te.Linear(256, 256, device="meta")
    assert layer(torch.empty(2, 256, device="meta")).is_meta

    layer.reset_parameters()

    assert abs(layer.weight.std() - 0.023) < 1e-3
    assert (layer.bias == 0).all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
@pytest.mark.parametrize("make_layer", [te.Linear, lambda *sizes: te.convert(torch.nn.Linear(*sizes))])
def test_a_copy_takes_the_scales_along_and_shares_nothing(clone, make_layer):
    layer, x, chosen = make_layer(16, 16), torch.randn(4, 16), recipe.DelayedScaling()
    run(layer, x, x, chosen)
    twin = clone(layer)

    expected = run(layer, 3 * x, x, chosen)[0]

    assert type(twin) is type(layer)
    assert_same(run(twin, 3 * x, x, chosen)[0], expected)


def test_every_recipe_is_available():
    for query in (te.is_fp8_available, te.is_mxfp8_available, te.is_fp8_block_scaling_available, te.is_nvfp4_available):
        assert query() is True
        assert query(return_reason=True) == (True, "")
