"""`te.make_graphed_callables`. Without a GPU, a stand-in for PyTorch's capture shows what would be replayed."""

import copy
import functools

import pytest
import torch
from gpus import real_gpus
from layers import assert_same_records, every_recipe, snapshot, train, two_layers
from support import assert_same, default_device

import nybble.pytorch as te
from nybble import NybbleError, recipe
from nybble.pytorch import graph


def sample():
    return (torch.ones(24, 64, requires_grad=True),)


def graphed(model, chosen, **options):
    return te.make_graphed_callables(model, sample(), enabled=True, recipe=chosen, **options)


@pytest.fixture
def replays(monkeypatch):
    """Warms up as PyTorch does, and lists the calls that would replay a graph. Like PyTorch's, they reuse buffers."""
    calls = []

    def capture(modules, samples, num_warmup_iters, allow_unused_input, pool):
        for module, tensors in zip(modules, samples, strict=True):
            for _ in range(num_warmup_iters):
                y = module(*tensors)
                torch.autograd.grad(y, [*tensors, *module.parameters()], torch.full_like(y, torch.nan))
            module.forward = functools.partial(replay, module.forward, tensors, torch.empty_like(y))

    def replay(eager, inputs, output, *tensors):
        calls.append(tensors)
        for buffer, tensor in zip(inputs, tensors, strict=True):
            buffer.data.copy_(tensor)
        y = eager(*tensors).clone()
        y.data = output.copy_(y.detach())
        return y

    monkeypatch.setattr(graph, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "make_graphed_callables", capture)
    return calls


@pytest.mark.cpu_only
@every_recipe
def test_a_module_runs_in_the_precision_given_whatever_surrounds_it(make_recipe):
    actual = train(graphed(two_layers(), make_recipe()), recipe.MXFP4BlockScaling(scale_rule="floor"), range(3))

    assert_same_records(actual, train(two_layers(), make_recipe(), range(3)))


def test_a_tuple_takes_a_switch_each_and_the_old_names():
    layers, (x,), chosen = (te.Linear(64, 64), te.Linear(64, 64)), sample(), recipe.MXFP4BlockScaling()
    expected = te.autocast(recipe=chosen)(layers[0])(x).detach(), layers[1](x).detach()

    results = te.make_graphed_callables(layers, (sample(), sample()), fp8_enabled=(True, False), fp8_recipe=chosen)

    assert results == layers
    for layer, wanted in zip(results, expected, strict=True):
        with te.autocast():
            assert_same(layer(x), wanted)


def test_a_copy_is_independent_and_eval_mode_is_left_to_the_caller():
    layer, (x,) = graphed(te.Linear(64, 64), recipe.MXFP4BlockScaling()), sample()
    twin = copy.deepcopy(layer)
    assert_same(twin(x), layer(x))

    torch.nn.init.zeros_(twin.weight)

    assert not twin(x).any()
    assert_same(layer.eval()(x), torch.nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.cpu_only
@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.NVFP4BlockScaling])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_warm_up_leaves_scales_and_random_state_as_they_were(replays, make_recipe, earlier_steps):
    def records(prepare):
        model = two_layers()
        train(model, make_recipe(), range(earlier_steps))
        return train(prepare(model), make_recipe(), range(2))

    assert_same_records(records(lambda model: graphed(model, make_recipe())), records(lambda model: model))
    assert len(replays) == 2


@pytest.mark.cpu_only
def test_a_call_that_a_graph_would_get_wrong_runs_eagerly(replays):
    layer, (x,) = te.Linear(64, 64), sample()
    graphed(layer, recipe.DelayedScaling(), sample_kwargs={"is_first_microbatch": True}, cache_quantized_params=True)
    layer(x, is_first_microbatch=False)
    assert len(replays) == 1
    before = snapshot(layer)

    with torch.no_grad():
        layer(x * 9, is_first_microbatch=False)
    assert_same_records([snapshot(layer)], [before])
    layer(x[:3], is_first_microbatch=False)
    for reentrant in (True, False):
        te.checkpoint(layer, x, is_first_microbatch=None, use_reentrant=reentrant).sum().backward()
    layer.weight = torch.nn.Parameter(layer.weight.clone())
    layer(x, is_first_microbatch=False)

    assert len(replays) == 1


@pytest.mark.cpu_only
def test_a_replay_changes_neither_the_sample_nor_an_earlier_result(replays):
    (x,) = sample()
    layer = te.make_graphed_callables(te.Linear(64, 64), (x,))

    results = [layer(factor * x).detach() for factor in (2, 3)]

    assert len(replays) == 2
    assert x.eq(1).all()
    assert_same(results[0], torch.nn.functional.linear(2 * x, layer.weight, layer.bias))


@pytest.mark.cpu_only
@pytest.mark.parametrize(("order", "replayed"), [("012", 3), ("02", 2), ("00", 1), ("102", 2), ("0101", 2), ("03", 1)])
def test_no_replay_overwrites_what_another_has_saved(replays, order, replayed):
    layers = te.make_graphed_callables(tuple(te.Linear(64, 64) for _ in range(3)), [sample()] * 3, pool=(0, 1))
    layers += (te.make_graphed_callables(te.Linear(64, 64), sample(), pool=(0, 1)),)

    for step in (1, 2):
        y = functools.reduce(lambda x, index: layers[int(index)](x), order, *sample())
        y.sum().backward()
        assert len(replays) == step * replayed


@pytest.mark.cpu_only
def test_a_backward_pass_whose_tensors_were_overwritten_raises(replays):
    first, second = te.make_graphed_callables((te.Linear(64, 64), te.Linear(64, 64)), [sample()] * 2)
    losses = first(*sample()).sum(), second(*sample()).sum()
    losses[0].backward(retain_graph=True)

    for loss in losses:
        with pytest.raises(NybbleError, match="have been overwritten"):
            loss.backward()


@pytest.mark.cpu_only
def test_a_module_with_state_in_python_is_not_captured(replays):
    class Caching(te.Linear):
        def forward(self, x):
            return super().forward(x, is_first_microbatch=False)

    for layer, reason in ((Caching(64, 64), "is_first"), (te.Linear(64, 64, delay_wgrad_compute=True), "delay_wgrad")):
        with pytest.warns(UserWarning, match=f"without a CUDA graph: .*{reason}"):
            graphed(layer, None)(*sample())
    with pytest.warns(UserWarning, match="without a CUDA graph: retain_graph"):
        graphed(te.Linear(64, 64), None, retain_graph_in_backward=True)(*sample())

    assert not replays


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"enabled": True, "fp8_enabled": True}, ValueError, "fp8_enabled and enabled"),
        ({"enabled": (True, False)}, ValueError, "enabled has 2 entries"),
        ({"_order": [1, -1]}, TypeError, "_order"),
        ({"recipe": "fp8"}, TypeError, "recipe is a str"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        te.make_graphed_callables(te.Linear(64, 64), sample(), **options)


@real_gpus
@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.MXFP8BlockScaling])
def test_replays_train_as_eager_calls_do_and_accumulate(gpu, make_recipe):
    with default_device(gpu.device), torch.cuda.device(gpu.device):
        models = graphed(two_layers(), make_recipe()), two_layers()
        assert models[0].forward.graph is not None
        assert_same_records(*(train(model, make_recipe(), range(3)) for model in models))
        for model in models:
            model.zero_grad()
            for factor in (1, 2):
                te.autocast(recipe=make_recipe())(model)(factor * sample()[0]).sum().backward()
            if not make_recipe().delayed():  # whose scales a graphed module updates after each call
                run = te.autocast(recipe=make_recipe())(model)
                (run(*sample()).sum() + run(3 * sample()[0]).sum()).backward()

    assert_same_records(*([snapshot(model)] for model in models))
