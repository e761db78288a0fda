"""`te.checkpoint`, the random states that it restores, and offloading."""

import contextlib
import copy

import pytest
import torch
from gpus import real_gpus
from layers import assert_all_same, assert_same_records, every_recipe, run, train, two_layers
from support import assert_same

import nybble.pytorch as te
from nybble import NybbleError, recipe
from nybble.pytorch import cpu_offload
from nybble.pytorch.quantization import FP8GlobalStateManager

both_modes = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "hooks"])


def tracker_with(seed):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", seed)
    return tracker


@every_recipe
@both_modes
def test_recompute_changes_nothing_with_dropout_from_both_generators(make_recipe, reentrant):
    def records(checkpoints):
        model, tracker = two_layers(), tracker_with(5)

        def part(x, *, layer, p):
            with tracker.fork():
                x = torch.dropout(x, p, True)
            return torch.dropout(layer(x), p, True)

        def forward(x):
            options = {"use_reentrant": reentrant, "get_rng_state_tracker": lambda: tracker}
            for layer in (model[0], model[2], model[0]):
                x = (
                    te.checkpoint(part, x, layer=layer, p=0.2, **options)
                    if checkpoints
                    else part(x, layer=layer, p=0.2)
                )
            return x

        return [*train(model, make_recipe(), range(3), forward), tracker.get_states()]

    assert_same_records(records(True), records(False))


@both_modes
def test_the_recompute_sees_the_recipe_and_the_contexts_of_the_first_run(reentrant):
    chosen, layer, seen = recipe.MXFP8BlockScaling(), te.Linear(8, 8), []

    @contextlib.contextmanager
    def noting(label):
        seen.append(label)
        yield

    def part(x):
        seen.append((FP8GlobalStateManager.get_fp8_recipe(), torch.is_autocast_enabled(x.device.type)))
        return layer(x)

    x = torch.randn(4, 8, requires_grad=True)
    with te.autocast(recipe=chosen), torch.autocast(x.device.type):
        y = te.checkpoint(part, x, use_reentrant=reentrant, context_fn=lambda: (noting("first"), noting("again")))
    y.sum().backward()

    assert seen == ["first", (chosen, True), "again", (chosen, True)]
    assert not FP8GlobalStateManager.is_fp8_enabled()


@both_modes
@pytest.mark.parametrize("trains_input", [True, False])
def test_gradients_reach_keywords_and_parameters(reentrant, trains_input):
    layer, source = te.Linear(8, 8), torch.randn(4, 8, requires_grad=trains_input)

    def gradients(wrap):
        layer.weight.grad = source.grad = None
        shared = source.sin()
        sum(wrap(layer, inp=shared).sum() for _ in range(2)).backward()
        return [layer.weight.grad, *[source.grad] * trains_input]

    actual = gradients(lambda f, **named: te.checkpoint(f, use_reentrant=reentrant, **named))

    assert_all_same(actual, gradients(lambda f, **named: f(**named)))


@both_modes
def test_a_checkpoint_keeps_only_its_input(reentrant):
    model, x, kept = two_layers(), torch.randn(16, 64, requires_grad=True), []

    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t), te.autocast():
        te.checkpoint(model, x, use_reentrant=reentrant)

    assert sum(kept) == x.numel()


def test_a_checkpoint_compiles():
    model, x, chosen = two_layers(), torch.randn(16, 64), recipe.MXFP8BlockScaling()
    compiled = torch.compile(lambda x: te.checkpoint(model[0], inp=x), backend="aot_eager", fullgraph=True)
    compiled.parameters = model[0].parameters

    assert_all_same(run(compiled, x, x, chosen), run(model[0], x, x, chosen))


def test_a_tracked_state_continues_and_leaves_the_global_one_alone():
    tracker, drawn = tracker_with(7), []
    torch.manual_seed(7)
    expected = [torch.rand(3), torch.rand(3)]
    torch.manual_seed(1)
    outside = torch.rand(3)

    torch.manual_seed(1)
    start = tracker.get_states()
    for step in range(3):
        if step == 2:
            tracker.set_states(start)
        with tracker.fork():
            drawn.append(torch.rand(3))

    assert_all_same([*drawn, torch.rand(3)], [*expected, expected[0], outside])


def test_a_tracker_refuses_repeats_and_unknown_names():
    tracker = tracker_with(7)
    with pytest.raises(ValueError, match="seed is 7"):
        tracker.add("other", 7)
    with pytest.raises(ValueError, match="name is 'model-parallel-rng'"):
        tracker.add("model-parallel-rng", 8)
    tracker.reset()
    with pytest.raises(ValueError, match=r"expected one of \[\]"), tracker.fork():
        pass


def offloaded(model, context, sync, x):
    for layer in model:
        with context:
            x = layer(x)
        x = sync(x)
    return x


@pytest.fixture
def moves(monkeypatch):
    """Takes the host for a GPU, and lists the size of each tensor that leaves it."""
    sizes, offload = [], cpu_offload._Saved.offload

    def noting(saved):
        address = saved.tensor.data_ptr()
        offload(saved)
        sizes.extend([saved.tensor.numel()] * (saved.tensor.data_ptr() != address))

    monkeypatch.setattr(cpu_offload, "_is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(cpu_offload, "MIN_BYTES", 1)
    monkeypatch.setattr(cpu_offload._Saved, "offload", noting)
    return sizes


@pytest.mark.parametrize("make_recipe", [recipe.DelayedScaling, recipe.NVFP4BlockScaling])
def test_offloading_changes_no_result(moves, make_recipe):
    model, pair = two_layers(), te.get_cpu_offload_context(enabled=True, num_layers=2, model_layers=3)
    actual = train(model, make_recipe(), range(3), lambda x: offloaded(model, *pair, x))

    assert_same_records(actual, train(two_layers(), make_recipe(), range(3)))
    assert moves


def test_only_unmarked_activations_of_the_chosen_layers_move(moves):
    model = torch.nn.Sequential(te.Linear(8, 16), te.Linear(16, 24), te.Linear(24, 32))
    x = torch.randn(5, 8, requires_grad=True)
    offloaded(model, *te.get_cpu_offload_context(enabled=True, num_layers=2, model_layers=3), x)
    assert moves == [5 * 8, 5 * 16]

    moves.clear()
    te.mark_not_offload(x)
    context, sync, manual = te.get_cpu_offload_context(enabled=True, model_layers=3, manual_synchronization=True)
    y = offloaded(model, context, sync, x)
    for layer_id in (0, 2):
        manual.start_offload_layer(layer_id)
        manual.release_activation_forward_gpu_memory(layer_id)
        manual.start_reload_layer(layer_id)

    assert moves == [5 * 24]
    assert_same(*(torch.autograd.grad(out.sum(), model[2].weight)[0] for out in (y, model(x))))
    with pytest.raises(ValueError, match="layer_id is 3"):
        manual.start_offload_layer(3)
    with pytest.raises(ValueError, match="num_layers is 4"):
        te.get_cpu_offload_context(enabled=True, num_layers=4, model_layers=3)


def test_a_saved_tensor_that_was_changed_in_place_is_noticed_as_without_offloading(moves):
    context, _, manual = te.get_cpu_offload_context(enabled=True, manual_synchronization=True)
    with context:
        y = torch.ones(4, requires_grad=True).exp()
    y += 1
    manual.start_offload_layer(0)

    with pytest.raises(NybbleError, match="changed in place"):
        y.sum().backward()


@real_gpus
def test_offloading_frees_the_gpus_memory(gpu):
    model = torch.nn.Sequential(*(te.LayerNormMLP(256, 1024, device=gpu.device) for _ in range(3)))
    x, used, grads = torch.randn(2048, 256, device=gpu.device), [], []
    for enabled in (False, True):
        twin, start = copy.deepcopy(model), torch.cuda.memory_allocated(gpu.device)
        with te.autocast():
            y = offloaded(twin, *te.get_cpu_offload_context(enabled, num_layers=3, model_layers=3), x)
        used.append(torch.cuda.memory_allocated(gpu.device) - start)
        grads.append(torch.autograd.grad(y.sum(), twin[0].fc1_weight)[0].cpu())
        del y, twin

    assert used[1] < used[0] / 2
    assert_same(*grads)
