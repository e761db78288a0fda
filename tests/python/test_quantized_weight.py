"""Layers built under `te.quantized_model_init`."""

import copy

import pytest
import torch
from gpus import one_gpu
from layers import assert_same_records, every_recipe, run, two_layers, without_noise
from support import assert_same
from test_quantized_tensor import OPTIMIZERS, through_safetensors, through_torch

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.errors import ArgumentError
from nybble.pytorch.optimizers import FusedAdam

MXFP4 = recipe.MXFP4BlockScaling()


def stored(make, chosen, **options):
    with te.quantized_model_init(recipe=chosen, **options):
        return make()


def train(model, chosen, optimizer, steps, evaluating=False):
    """What each step gives, on data that depend on the step alone."""
    records = []
    for step in steps:
        torch.manual_seed(step)
        x = torch.randn(24, 64)
        if evaluating:
            with (torch.no_grad, torch.inference_mode)[step % 2](), te.autocast(recipe=chosen):
                model(x)
        optimizer.zero_grad()
        with te.autocast(recipe=chosen):
            y = model(x)
        (y - x).square().mean().backward()
        optimizer.step()
        records.append({"y": y.detach()} | {name: p.grad.clone() for name, p in model.named_parameters()})
    return records


@every_recipe
def test_a_layer_keeps_one_copy_and_computes_as_a_plain_one(make_recipe):
    chosen = without_noise(make_recipe)
    plain = te.Linear(256, 136, params_dtype=torch.bfloat16)
    layer = stored(lambda: te.Linear(256, 136, params_dtype=torch.bfloat16), chosen)
    layer.load_state_dict(plain.state_dict())
    x, grad = torch.randn(20, 256).bfloat16(), torch.randn(20, 136).bfloat16()

    y, dx, dw, db = run(layer, x, grad, chosen)

    assert isinstance(layer.weight, torch.nn.Parameter)
    assert (type(layer.weight), type(layer.bias), layer.weight.master) == (te.QuantizedTensor, torch.nn.Parameter, None)
    assert layer.weight.codes.nbytes < (0.29 if layer.weight.scheme.format == "e2m1" else 0.52) * plain.weight.nbytes
    expected = run(plain, x, grad, chosen)
    assert_same(dw, expected[2])
    assert_same(db, expected[3])
    if not chosen.delayed():  # whose first step leaves a plain weight unscaled
        assert_same(y, expected[0])
        if layer.weight.scheme.block in ("row", (1, 32)):  # the column-wise copy comes from the row-wise one
            plain.float().weight.data.copy_(layer.weight.dequantize(dtype=torch.float32))
            expected = run(plain, x.float(), grad.float(), chosen)
        assert_same(dx, expected[1].bfloat16())


@pytest.mark.parametrize(
    "make", [*OPTIMIZERS.values(), lambda p: FusedAdam(p, lr=1e-4)], ids=[*OPTIMIZERS, "FusedAdam"]
)
def test_steps_far_below_a_code_converge_like_those_of_a_plain_weight(make):
    x, teacher = torch.randn(128, 32), 0.005 * torch.randn(32, 32)
    layer = stored(lambda: te.Linear(32, 32, bias=False), MXFP4)
    plain = te.Linear(32, 32, bias=False)
    plain.weight.data.copy_(layer.weight)
    target = x @ (plain.weight.detach() * 0.5 + teacher).T

    def losses(model):
        optimizer = make(model.parameters())
        for _ in range(150):
            optimizer.zero_grad()
            with te.autocast(recipe=MXFP4):
                loss = (model(x) - target).square().sum(1).mean() / 4
            loss.backward()
            optimizer.step()
            yield loss.item()

    first, *_, last = losses(layer)

    assert last < first / 2
    assert last == pytest.approx(list(losses(plain))[-1], rel=0.1)


@every_recipe
def test_evaluation_between_steps_changes_nothing(make_recipe):
    chosen = make_recipe()
    models = [stored(two_layers, chosen) for _ in range(2)]

    runs = [
        train(m, chosen, FusedAdam(m.parameters()), range(3), e) for m, e in zip(models, (True, False), strict=True)
    ]

    assert_same_records(*runs)


@pytest.mark.parametrize("through", [through_torch, through_safetensors])
@pytest.mark.parametrize("chosen", [recipe.DelayedScaling(), recipe.NVFP4BlockScaling()], ids=["delayed", "nvfp4"])
@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda p: FusedAdam(p, master_weights=True)])
def test_training_resumes_exactly(through, chosen, make):
    model, between, resumed = (stored(lambda seed=seed: two_layers(seed), chosen) for seed in range(3))
    optimizer, resumed_optimizer = make(model.parameters()), make(resumed.parameters())
    train(model, chosen, optimizer, range(3))

    between.load_state_dict(through(model.state_dict()))
    resumed.load_state_dict(through(between.state_dict()))
    resumed_optimizer.load_state_dict(through_torch(optimizer.state_dict()))

    expected = train(model, chosen, optimizer, range(3, 6))
    assert_same_records(train(resumed, chosen, resumed_optimizer, range(3, 6)), expected)


def test_with_preserved_values_and_master_weights_it_trains_as_float32_parameters_do():
    chosen = recipe.Float8CurrentScaling()
    model, plain = stored(two_layers, chosen, preserve_high_precision_init_val=True), two_layers()
    assert_same(model[0].weight.get_high_precision_init_val(), plain[0].weight)

    runs = [train(m, chosen, FusedAdam(m.parameters(), master_weights=True), range(4)) for m in (model, plain)]

    assert_same_records(*runs)
    model[0].weight.clear_high_precision_init_val()
    assert model[0].weight.get_high_precision_init_val() is model[0].weight.master is None
    assert not hasattr(stored(two_layers, chosen)[0].weight, "get_high_precision_init_val")


def test_a_plain_model_loads_its_state_and_it_runs_outside_autocast():
    model, plain, x = stored(two_layers, MXFP4), two_layers(1), torch.randn(3, 64)

    plain.load_state_dict(model.state_dict())

    assert_same(model(x), plain(x))
    assert te.plain_state_dict(model).keys() <= plain.state_dict().keys()


def test_the_meta_device_copies_and_casts_keep_it_quantized():
    expected = stored(two_layers, MXFP4)[0]
    layer = stored(lambda: te.Linear(64, 64, device="meta"), MXFP4)
    assert layer.weight.codes.is_meta

    torch.manual_seed(0)
    layer.reset_parameters()

    for other in (layer, copy.deepcopy(layer), copy.deepcopy(layer).to(torch.bfloat16)):
        assert_same(other.weight.codes, expected.weight.codes)
        assert other.weight.master is None


@pytest.mark.cpu_only
def test_a_compiled_model_trains_as_an_eager_one():
    model = stored(two_layers, MXFP4)
    compiled = copy.deepcopy(model)
    compiled.compile(fullgraph=True, backend="aot_eager")

    assert_same_records(*(train(m, MXFP4, torch.optim.SGD(m.parameters(), lr=1), range(3)) for m in (compiled, model)))


def test_every_matrix_of_a_block_and_of_experts_is_stored_and_gets_a_gradient():
    block = stored(lambda: te.TransformerLayer(64, 128, 4, fuse_qkv_params=True), MXFP4)
    experts = stored(lambda: te.GroupedLinear(2, 64, 32), MXFP4)

    with te.autocast(recipe=MXFP4):
        experts(block(torch.randn(8, 1, 64))[:, 0], [3, 5]).square().sum().backward()

    for p in (*block.parameters(), *experts.parameters()):
        assert isinstance(p, te.QuantizedTensor) == (p.ndim == 2)
        assert p.grad.any()


@one_gpu
def test_a_gpu_runs_it_as_it_runs_a_plain_layer(gpu):
    chosen = recipe.Float8CurrentScaling()
    layers = stored(two_layers, chosen)[0], two_layers()[0]
    x, grad = torch.randn(2, 20, 64)

    for pair in zip(*(gpu.run(run, layer, x, grad, chosen) for layer in layers), strict=True):
        assert_same(*pair)


def test_contexts_nest_and_another_recipe_is_refused():
    with te.fp8_model_init():
        layer = te.Linear(32, 32)
        assert type(stored(lambda: te.Linear(32, 32), None, enabled=False).weight) is torch.nn.Parameter
    assert layer.weight.scheme == nybble.scheme("fp8")

    with pytest.raises(ArgumentError, match="quantized_model_init"), te.autocast(recipe=MXFP4):
        layer(torch.ones(1, 32))
