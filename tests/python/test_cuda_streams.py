"""Good behaviour on the caller's stream, device and allocator."""

import copy

import pytest
import torch
from gpus import GPUS, ONE_GPU, counter, counter_at, emulated_gpus, real_gpus
from layers import every_recipe, run
from support import assert_same

import nybble
import nybble.pytorch as te
from nybble import recipe

one_emulated_gpu = pytest.mark.parametrize("gpu", [gpu for gpu in ONE_GPU if gpu.is_emulated], ids=str)


def setup(gpu):
    layer = te.Linear(64, 48, params_dtype=torch.bfloat16, device=gpu.device)
    return layer, *(torch.randn(32, size, dtype=torch.bfloat16, device=gpu.device) for size in (64, 48))


def counted(work, *names):
    before = [counter(name).value for name in names]
    work()
    return {name: counter(name).value - start for name, start in zip(names, before, strict=True)}


@one_emulated_gpu
@every_recipe
def test_after_warm_up_a_step_only_queues_work_on_the_callers_stream(gpu, make_recipe):
    arguments = *setup(gpu), make_recipe()
    gpu.run(run, *arguments)
    forbidden = "waits", "copies", "allocations", "modules", "heuristics", "on other streams"

    counts = counted(lambda: gpu.run(run, *arguments), "launches", *forbidden)

    assert counts.pop("launches") > 0
    assert counts == dict.fromkeys(forbidden, 0)
    assert counter("open contexts").value == 0


@one_emulated_gpu
def test_what_a_replay_would_get_wrong_is_refused_during_a_capture(gpu):
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad = torch.ones(4)
    adam = te.optimizers.FusedAdam([weight])

    with gpu.active(), counter_at("capturing", 1):
        for work in (adam.step, lambda: nybble.encode(weight.grad, "e2m1")):
            with pytest.raises(nybble.ArgumentError, match="cannot be captured in a CUDA graph"):
                work()

    assert weight.eq(1).all()


@emulated_gpus
def test_one_launch_updates_a_whole_model(gpu):
    model = torch.nn.Sequential(*(te.Linear(16, 16, params_dtype=torch.bfloat16) for _ in range(100)))
    context = te.autocast(recipe=recipe.DelayedScaling(amax_history_len=2))

    with gpu.active():
        context.__enter__()
        for layer in model:
            layer(torch.full((16, 16), 4.0).bfloat16())
        counts = counted(lambda: context.__exit__(None, None, None), "launches")

    assert counts == {"launches": 1}
    assert {layer.state_dict()["delayed_scaling.scale"][0].item() for layer in model} == {112}


@pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")
def test_several_devices_in_one_process():
    x = torch.randn(64, 64).bfloat16()
    expected = nybble.quantize(x, "mxfp8").data

    for gpu in GPUS * 2:
        assert_same(gpu.run(nybble.quantize, x, "mxfp8").data, expected)


@real_gpus
def test_tensors_on_different_devices_are_refused(gpu):
    with pytest.raises(ValueError, match="w is on device cpu, expected cuda"):
        nybble.linear(torch.ones(2, 2, device=gpu.device), torch.ones(2, 2))


@real_gpus
@every_recipe
def test_work_follows_the_current_stream(gpu, make_recipe):
    layer, x, grad = setup(gpu)
    torch.manual_seed(1)
    expected = run(copy.deepcopy(layer), x, grad, make_recipe())
    late = torch.zeros_like(x)
    torch.cuda.synchronize(gpu.device)

    torch.manual_seed(1)
    with torch.cuda.stream(torch.cuda.Stream(gpu.device)):
        torch.cuda._sleep(10**8)
        results = run(layer, late.copy_(x), grad, make_recipe())
    torch.cuda.synchronize(gpu.device)

    for actual, wanted in zip(results, expected, strict=True):
        assert_same(actual, wanted)


@real_gpus
@every_recipe
def test_a_cuda_graph_replays_with_fresh_scales_and_random_bits(gpu, make_recipe):
    layer, x, grad = setup(gpu)
    twin, chosen, graph = copy.deepcopy(layer), make_recipe(), torch.cuda.CUDAGraph()
    with torch.cuda.device(gpu.device):
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            for each in (layer, twin):
                run(each, x, grad, chosen)
        with torch.cuda.graph(graph, stream=side):
            y, dx, *_ = run(layer, x, grad, chosen)

        for factor in (1, 8, 1 / 64):
            x *= factor
            graph.replay()
            assert_same(y, run(twin, x, grad, chosen)[0])
        previous = dx.clone()
        graph.replay()

    assert torch.equal(dx, previous) != chosen.nvfp4()
