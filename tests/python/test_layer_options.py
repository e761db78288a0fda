"""The options that every linear layer has: where weight gradients go, stored weights, calibration and overrides."""

import copy
import functools

import pytest
import torch
from layers import LAYERS, assert_all_same, every_layer, every_recipe, make_layer, matrices, run, without_noise
from support import assert_same
from torch.utils.checkpoint import checkpoint

import nybble
import nybble.pytorch as te
from nybble import recipe

with_and_without_recipe = pytest.mark.parametrize("chosen", [None, recipe.MXFP8BlockScaling()], ids=["plain", "mxfp8"])


def context(chosen):
    return te.autocast(chosen is not None, recipe=chosen)


def step(layer, chosen, seed, forward=None, **options):
    """The output and the input's gradient."""
    torch.manual_seed(seed)
    x = torch.randn(24, 64, dtype=next(layer.parameters()).dtype, requires_grad=True)
    with context(chosen):
        y = (layer if forward is None else forward)(x, **options)
    y.backward(torch.randn_like(y))
    return [y, x.grad]


def with_main_grads(layer, fill=1.0):
    for weight in matrices(layer):
        weight.main_grad = torch.full(weight.shape, fill)
    return layer


@every_layer
@with_and_without_recipe
def test_weight_gradients_accumulate_in_main_grad(kind, chosen):
    plain, fused = make_layer(kind), with_main_grads(make_layer(kind, fuse_wgrad_accumulation=True))

    def check(offset):
        for ordinary, weight in zip(plain.parameters(), fused.parameters(), strict=True):
            if weight.ndim == 1:
                assert_same(weight.grad, ordinary.grad)
            else:
                assert weight.grad is None
                torch.testing.assert_close(weight.main_grad, ordinary.grad + offset, rtol=1e-5, atol=1e-4)

    for seed in range(2):
        assert_all_same(step(fused, chosen, seed), step(plain, chosen, seed))
    check(offset=1)

    plain.zero_grad()
    fused.zero_grad()
    for seed, first in enumerate((True, False, False)):
        assert_all_same(step(fused, chosen, seed, is_first_microbatch=first), step(plain, chosen, seed))
    check(offset=0)


@with_and_without_recipe
def test_main_grad_gets_sums_that_bfloat16_would_round(chosen):
    layer = with_main_grads(te.Linear(32, 32, params_dtype=torch.bfloat16, fuse_wgrad_accumulation=True), 0.0)

    with context(chosen):
        layer(torch.ones(257, 32, dtype=torch.bfloat16)).sum().backward()

    assert (layer.weight.main_grad == 257).all()


def twice(layer, x):
    return layer(layer(x, True), True)


def first_then_cached(layer, x):
    return layer(layer(x, True), False)


def in_two_checkpoints(layer, x):
    once = functools.partial(checkpoint, lambda x: layer(x, True), use_reentrant=True)
    return once(once(x))


@with_and_without_recipe
@pytest.mark.parametrize("use", [twice, first_then_cached, in_two_checkpoints])
def test_overwriting_drops_only_what_earlier_passes_left(chosen, use):
    plain, fused = make_layer("linear"), with_main_grads(make_layer("linear", fuse_wgrad_accumulation=True), torch.nan)
    for seed in range(2):
        plain.zero_grad()
        for layer in (plain, fused):
            step(layer, chosen, seed, functools.partial(use, layer))

        torch.testing.assert_close(fused.weight.main_grad, plain.weight.grad)


@with_and_without_recipe
def test_megatrons_attributes_are_honoured(chosen):
    plain, layer = make_layer("linear"), with_main_grads(make_layer("linear", fuse_wgrad_accumulation=True), torch.nan)
    weight, fired = layer.weight, []
    weight.grad_added_to_main_grad, weight.zero_out_wgrad, weight.overwrite_main_grad = False, True, True
    weight.register_post_accumulate_grad_hook(fired.append)

    for each in (plain, layer):
        step(each, chosen, 0)

    assert weight.grad_added_to_main_grad
    assert len(fired) == 1
    assert (weight.grad == 0).all()
    torch.testing.assert_close(weight.main_grad, plain.weight.grad)


def test_a_missing_main_grad_is_named():
    layer = make_layer("linear", fuse_wgrad_accumulation=True)
    with pytest.raises(ValueError, match="main_grad is not set"):
        step(layer, None, 0)
    layer.weight.main_grad = torch.zeros(64)
    with pytest.raises(ValueError, match=r"main_grad has shape \[64\]"):
        step(layer, None, 0)


@every_layer
@pytest.mark.parametrize("chosen", [None, recipe.DelayedScaling(), recipe.NVFP4BlockScaling()], ids=["plain", "8", "4"])
@pytest.mark.parametrize("fuse", [False, True])
def test_delayed_weight_gradients_come_with_backward_dw(kind, chosen, fuse):
    options = {"fuse_wgrad_accumulation": fuse, "params_dtype": torch.bfloat16}
    prompt, late = (with_main_grads(make_layer(kind, delay_wgrad_compute=flag, **options)) for flag in (False, True))
    calls = []
    late.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(None))
    for seed in range(2):
        assert_all_same(step(late, chosen, seed), step(prompt, chosen, seed))
    assert all(weight.grad is None and (weight.main_grad == 1).all() for weight in matrices(late))

    late.backward_dw()
    late.backward_dw()
    prompt.backward_dw()

    for actual, expected in zip(late.parameters(), prompt.parameters(), strict=True):
        name = "main_grad" if fuse and actual.ndim > 1 else "grad"
        assert_same(getattr(actual, name), getattr(expected, name))
    assert (len(calls), late.need_backward_dw(), prompt.need_backward_dw()) == (2, True, False)
    with pytest.raises(nybble.errors.NybbleError, match="no weight gradient is waiting"):
        late.backward_dw()


@every_layer
def test_cached_weights_are_reused_until_they_change(kind):
    layer, x = make_layer(kind), torch.randn(24, 64)
    with te.autocast(recipe=recipe.MXFP4BlockScaling()):
        first = layer(x, is_first_microbatch=True)
        assert_same(first, layer(x))
        matrices(layer)[-1].data.neg_()  # unseen by autograd
        assert_same(layer(x, is_first_microbatch=False), first)

        with torch.no_grad():
            matrices(layer)[-1].mul_(2)
        assert_same(layer(x, is_first_microbatch=False), layer(x))
        assert not torch.equal(layer(x), first)


WHOLE_MATRICES = pytest.mark.parametrize("kind", [kind for kind in LAYERS if kind not in ("split", "stacked")])


@WHOLE_MATRICES
@every_recipe
def test_stored_weights_give_what_their_values_do(kind, make_recipe):
    chosen = without_noise(make_recipe)
    with te.quantized_model_init(recipe=chosen):
        stored = make_layer(kind)
    plain, x, grad = make_layer(kind), torch.randn(24, 64), torch.randn(24, 64)

    actual, expected = run(stored, x, grad, chosen), run(plain, x, grad, chosen)

    assert all(isinstance(weight, te.QuantizedTensor) for weight in matrices(stored))
    assert all(type(result) is torch.Tensor for result in actual)
    if make_recipe in (recipe.Float8CurrentScaling, recipe.Float8BlockScaling, recipe.NVFP4BlockScaling):
        assert_all_same(actual, expected)  # one set of codes serves rows and columns
    elif not chosen.delayed():
        assert_same(actual[0], expected[0])
    for got, wanted in zip(actual, expected, strict=True):
        assert (got - wanted).norm() <= 0.25 * wanted.norm()


@WHOLE_MATRICES
def test_stored_weights_run_unquantized_but_under_no_other_recipe(kind):
    with te.quantized_model_init(recipe=recipe.MXFP8BlockScaling()):
        stored = with_main_grads(make_layer(kind, fuse_wgrad_accumulation=True))
    plain = with_main_grads(make_layer(kind, fuse_wgrad_accumulation=True))
    plain.load_state_dict(stored.state_dict())

    for chosen in (None, recipe.MXFP8BlockScaling()):
        assert_same(step(stored, chosen, 0)[0], step(plain, chosen, 0)[0])
    assert all(weight.grad is None and (weight.main_grad != 1).any() for weight in matrices(stored)[::2])
    with pytest.raises(ValueError, match="this weight is stored as"):
        step(stored, recipe.MXFP4BlockScaling(), 0)


@pytest.mark.parametrize(("kind", "argument"), [("split", "parameters_split"), ("stacked", "single_grouped_weight")])
def test_only_whole_matrices_are_stored(kind, argument):
    with te.quantized_model_init(), pytest.raises(ValueError, match=argument):
        make_layer(kind)


def test_a_stored_weight_leaves_the_meta_device_quantized():
    with te.quantized_model_init():
        layer = te.Linear(128, 128, device="meta")

    layer.reset_parameters()

    assert isinstance(layer.weight, te.QuantizedTensor)
    assert abs(layer.weight.std() - 0.023) < 1e-3


@every_layer
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calibration_computes_unquantized_and_sets_the_scales(kind, mode):
    layer, x = make_layer(kind), torch.randn(24, 64)
    for weight in matrices(layer):
        weight.data *= 1e5  # far past what an unscaled cast holds
    chosen, exact = recipe.DelayedScaling(amax_history_len=4), layer(x)

    def error():
        with torch.no_grad(), te.autocast(recipe=chosen):
            return (layer(x) - exact).norm() / exact.norm()

    before = error()
    with mode(), te.autocast(enabled=False, calibrating=True, recipe=chosen):
        assert_same(layer(x), exact)

    assert error() < 0.1 < before
    step(layer, chosen, 0)


@pytest.mark.parametrize("enabled", [False, True])
def test_fp8_meta_has_transformer_engines_columns(enabled):
    layer = te.GroupedLinear(2, 8, 8, init_method=lambda weight: weight.fill_(0.5))
    x, chosen = torch.tensor([2.0, 4.0])[:, None].repeat(1, 8), recipe.DelayedScaling(amax_history_len=3)
    assert dict(layer.fp8_meta) == {"num_gemms": 2, "fp8_checkpoint": False}

    with torch.no_grad(), te.autocast(enabled, calibrating=True, recipe=chosen):
        layer(x, [1, 1])

    assert layer.fp8_meta["scaling_fwd"].scale.tolist() == [224, 896, 1, 112, 896, 1]
    assert layer.fp8_meta["scaling_fwd"].amax_history.tolist() == [[0] * 6, [0] * 6, [2, 0.5, 0, 4, 0.5, 0]]
    run(layer, x, 4 * x, chosen, m_splits=[1, 1])
    assert layer.fp8_meta["scaling_bwd"].scale.tolist() == [57344 / 8, 1, 57344 / 16, 1]
    with pytest.raises(TypeError):
        layer.fp8_meta["recipe"] = chosen


@pytest.mark.parametrize("make_recipe", [kind for kind in recipe.RECIPES.values() if kind is not recipe.DelayedScaling])
@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override_leaves_the_backward_pass_unquantized(make_recipe, override):
    layer, x, grad = make_layer("linear"), torch.randn(24, 64), torch.randn(24, 64)
    operands = {"input": x, "weight": layer.weight.detach()}
    if override == "dequantized":
        schemes = make_recipe().schemes()
        operands = {role: nybble.quantize(values, schemes[role][0]).dequantize() for role, values in operands.items()}

    y, *gradients = run(layer, x, grad, make_recipe(backward_override=override))

    assert_same(y, run(layer, x, grad, make_recipe())[0])
    torch.testing.assert_close(gradients, [grad @ operands["weight"], grad.T @ operands["input"], grad.sum(0)])


@every_layer
@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_override_reaches_every_layer(kind, override):
    layer, x, grad = make_layer(kind), torch.randn(24, 64), torch.randn(24, 64)
    with te.autocast(enabled=False):
        exact = torch.autograd.grad(layer(x.requires_grad_()), x, grad)[0]

    quantized = run(copy.deepcopy(layer), x, grad, recipe.MXFP4BlockScaling())
    y, dx, *_ = run(layer, x, grad, recipe.MXFP4BlockScaling(backward_override=override))

    assert_same(y, quantized[0])
    assert (dx - exact).norm() < 0.9 * (quantized[1] - exact).norm()


def test_backward_override_is_checked():
    with pytest.raises(ValueError, match="backward_override is 'high_precision'"):
        recipe.DelayedScaling(backward_override="high_precision")
    with pytest.raises(ValueError, match="backward_override is 'exact'"):
        recipe.MXFP8BlockScaling(backward_override="exact")
