"""What a layer remembers from step to step: scales, cached weights, and both across saving and loading."""

import copy
import gc
import io
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from layers import assert_same_records, every_recipe, run, snapshot, train, two_layers, without_noise
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe
from nybble.pytorch.runtime import state


def test_delayed_scales_update_once_a_step_and_in_two_stages():
    layer, chosen = te.Linear(8, 8, init_method=lambda w: w.fill_(0.5)), recipe.DelayedScaling(amax_history_len=3)

    def scale():
        return layer.state_dict()["delayed_scaling.scale"].tolist()

    with te.autocast(recipe=chosen):
        with te.autocast(recipe=chosen):
            first = layer(torch.full((2, 8), 2.0))
        second = layer(torch.full((2, 8), 4.0))
        assert scale() == [1, 1, 1]
    assert scale() == [448 / 4, 448 / 0.5, 1]
    (first + 8 * second).sum().backward()

    assert scale() == [448 / 4, 448 / 0.5, 57344 / 8]
    assert layer.state_dict()["delayed_scaling.amax_history"].tolist() == [[0, 0, 4], [0, 0, 0.5], [0, 0, 8]]


def test_a_new_history_length_keeps_the_newest_amaxes():
    layer = te.Linear(8, 8)
    for amax, length in [(1, 4), (2, 4), (3, 4), (4, 3), (5, 5)]:
        run(layer, torch.full((1, 8), float(amax)), torch.ones(1, 8), recipe.DelayedScaling(amax_history_len=length))

    assert layer.bfloat16().state_dict()["delayed_scaling.amax_history"][0].tolist() == [0, 0, 3, 4, 5]


def step_by_hand(layer):
    with torch.no_grad():
        layer.weight.mul_(-1)


def step_by_loading(layer):
    layer.load_state_dict(layer.state_dict() | {"weight": -layer.weight.detach()})


WEIGHT_CHANGES = {
    "sgd": lambda layer: torch.optim.SGD(layer.parameters(), lr=1e-3).step(),
    "fused": lambda layer: torch.optim.AdamW(layer.parameters(), lr=2e-3, fused=True).step(),
    "by_hand": step_by_hand,
    "load": step_by_loading,
}


@every_recipe
@pytest.mark.parametrize("change", WEIGHT_CHANGES.values(), ids=WEIGHT_CHANGES)
@pytest.mark.parametrize("first_flag", [True, False])
def test_cached_weights_follow_every_change(make_recipe, change, first_flag):
    chosen = make_recipe(amax_history_len=3, margin=1) if make_recipe is recipe.DelayedScaling else make_recipe()
    histories = []
    for cached in (False, True):
        torch.manual_seed(0)
        layer, records = te.Linear(64, 64), []
        for _ in range(3):
            layer.zero_grad()
            for micro in range(4):
                x = torch.randn(16, 64, requires_grad=True)
                with te.autocast(recipe=chosen):
                    y = layer(x, is_first_microbatch=(first_flag and micro == 0) if cached else None)
                y.square().sum().backward()
                records.append({"y": y.detach(), "dx": x.grad, "dw": layer.weight.grad.clone()})
            change(layer)
        histories.append(records)

    if not chosen.delayed():
        assert_same_records(*histories)
    for plain, cached in zip(*histories, strict=True):
        assert all((cached[name] - plain[name]).norm() < 0.2 * plain[name].norm() for name in plain)


def test_a_cached_weight_is_really_reused():
    layer, x = te.Linear(32, 32), torch.randn(4, 32)
    with te.autocast():
        first = layer(x, is_first_microbatch=True)
        layer.weight.data.zero_()  # unseen by autograd

        assert_same(layer(x, is_first_microbatch=False), first)
        assert (layer(x, is_first_microbatch=True) == 0).all()


@every_recipe
@pytest.mark.parametrize("cached", [None, False])
def test_evaluation_leaves_training_alone(make_recipe, cached):
    histories = []
    for evaluate in (False, True):
        torch.manual_seed(0)
        layer, records = te.Linear(64, 64), []
        for step, mode in enumerate((torch.no_grad, torch.inference_mode)):
            if evaluate:
                with te.autocast(recipe=make_recipe()), mode():
                    layer(torch.full((3, 64), 100.0))
                with mode(), te.autocast(recipe=make_recipe()):
                    layer(torch.full((3, 64), 100.0), cached)
            records += train(layer, make_recipe(), [step], forward=lambda x, layer=layer: layer(x, cached))
        histories.append(records)

    assert_same_records(*histories)


def test_models_share_no_state_and_are_freed():
    chosen = recipe.DelayedScaling(amax_history_len=4)
    first, second = two_layers(), two_layers()
    assert_same_records(train(first, chosen, range(2)), train(second, chosen, range(2)))
    before = snapshot(second)

    train(first, chosen, range(2, 7))
    watched = [weakref.ref(t) for t in first.state_dict(keep_vars=True).values()]
    del first
    gc.collect()

    assert_same_records([snapshot(second)], [before])
    assert all(ref() is None for ref in watched)


def generator():
    device = torch.get_default_device()
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("through_file", [through_safetensors, through_torch])
@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.NVFP4BlockScaling])
def test_training_resumes_exactly(through_file, make_recipe):
    model = two_layers()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, make_recipe(), range(3), optimizer=optimizer)
    first, moments, random = (
        through_file(model.state_dict()),
        copy.deepcopy(optimizer.state_dict()),
        generator().get_state(),
    )
    expected = train(model, make_recipe(), range(3, 6), optimizer=optimizer)

    between, resumed = two_layers(1), two_layers(2)
    between.load_state_dict(first)
    second = through_file(between.state_dict())
    resumed.load_state_dict(second)
    optimizer = torch.optim.Adam(resumed.parameters())
    optimizer.load_state_dict(moments)
    generator().set_state(random)

    assert_same_records([second], [first])
    assert_same_records(train(resumed, make_recipe(), range(3, 6), optimizer=optimizer), expected)


def test_the_stored_sample_still_opens():
    layer = te.Linear(8, 4)
    stored = safetensors.torch.load_file(Path(__file__).parents[1] / "samples" / "delayed_linear.safetensors")

    layer.load_state_dict(stored)

    assert_same_records([layer.state_dict()], [stored | {"_extra_state": torch.empty(0, dtype=torch.uint8)}])
    with torch.no_grad(), te.autocast(recipe=recipe.DelayedScaling(amax_history_len=4)):
        # Its input scale was set by an amax of 2, so a larger input saturates there.
        assert_same(layer(torch.full((1, 8), 100.0)), layer(torch.full((1, 8), 2.0)))


def test_damaged_scaling_state_is_refused():
    layer = te.Linear(8, 8)
    run(layer, torch.ones(1, 8), torch.ones(1, 8), recipe.DelayedScaling())
    state = layer.state_dict()

    with pytest.raises(RuntimeError, match=r"delayed_scaling\.scale is \[0"):
        layer.load_state_dict(state | {"delayed_scaling.scale": torch.zeros(3)})
    del state["delayed_scaling.amax_history"]
    with pytest.raises(RuntimeError, match=r"Missing.*delayed_scaling\.amax_history"):
        layer.load_state_dict(state)


def test_transformer_engines_pickled_state_is_not_read():
    layer = te.Linear(8, 8)
    layer.load_state_dict(layer.state_dict() | {"_extra_state": torch.empty(0, dtype=torch.uint8)})

    with pytest.warns(UserWarning, match="scales restart"):
        layer.load_state_dict(layer.state_dict() | {"_extra_state": torch.ones(9, dtype=torch.uint8)})


@every_recipe
def test_a_model_learns(make_recipe):
    model, target = two_layers(), torch.randn(64, 64) / 8
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    losses = []
    for _ in range(100):
        x = torch.randn(128, 64)
        with te.autocast(recipe=without_noise(make_recipe)):
            losses.append((model(x) - x @ target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()

    assert losses[-1] < 0.4 * losses[0]


@pytest.mark.parametrize("change", ["split", "parametrized", "replaced", "data"])
def test_a_cached_weight_follows_whatever_it_is_made_from(change):
    layer = te.Linear(32, 32, bias=False, parameters_split=("q", "k") if change == "split" else None)
    if change == "parametrized":
        torch.nn.utils.parametrize.register_parametrization(layer, "weight", torch.nn.Tanh())
    x = torch.randn(4, 32)

    with te.autocast(), torch.no_grad():
        layer(x, is_first_microbatch=True)
        if change == "replaced":
            layer.weight = torch.nn.Parameter(torch.empty(32, 32).zero_())
        elif change == "data":
            layer.weight.data = torch.zeros(32, 32)
        else:
            torch._foreach_zero_(list(layer.parameters()))

        assert (layer(x, is_first_microbatch=False) == 0).all()


def test_one_overflow_does_not_freeze_a_scale():
    layer, x, grad = te.Linear(16, 16), torch.randn(8, 16), torch.randn(8, 16) * 1e-7
    exact = grad.T @ x
    assert run(layer, x, grad / 0, recipe.DelayedScaling())[2].isnan().all()

    run(layer, x, grad, recipe.DelayedScaling())

    assert (run(layer, x, grad, recipe.DelayedScaling())[2] - exact).norm() < 0.15 * exact.norm()


def test_created_scales_take_a_load_in_place():
    chosen, trained, fresh = recipe.DelayedScaling(amax_history_len=4), two_layers(), two_layers()
    train(trained, chosen, range(2))

    te.create_scales(fresh, chosen)
    for name, tensor in fresh.state_dict().items():  # as torch.distributed.checkpoint loads
        tensor.copy_(trained.state_dict()[name])

    assert_same_records(train(fresh, chosen, [2]), train(trained, chosen, [2]))


def test_evaluating_without_delayed_scales_is_reported_once(caplog):
    layer, x, delayed = te.Linear(8, 8), torch.ones(1, 8), recipe.DelayedScaling()
    state._report_unscaled.cache_clear()
    with torch.no_grad():
        with te.autocast(calibrating=True, recipe=delayed):
            layer(x)
        with te.autocast(recipe=delayed):
            layer(te.ops.Quantize()(x))
            assert not caplog.records
            te.Linear(8, 8)(te.Linear(8, 8)(x))
    assert ["casts unscaled" in message for message in caplog.messages] == [True]


def test_data_parallel_cannot_drop_a_recipe():
    layer = te.Linear(8, 8)
    assert layer._replicate_for_data_parallel()._is_replica  # what nn.DataParallel calls, given two GPUs
    with te.autocast(), pytest.raises(nybble.NybbleError, match="DataParallel"):
        layer._replicate_for_data_parallel()
