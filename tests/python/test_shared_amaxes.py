"""Delayed scaling on several ranks, which need not run the same layers."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import ranks
import torch
import torch.distributed as dist
from layers import run
from shared_layers import calls_of
from torch.utils.checkpoint import checkpoint

import nybble.pytorch as te
from nybble import recipe

pytestmark = pytest.mark.cpu_only
DELAYED = recipe.DelayedScaling(amax_history_len=4)


def amaxes(layer):
    """Those of the input and the gradient that the scales stand for."""
    scale = layer.state_dict()["delayed_scaling.scale"]
    return [round(448 / float(scale[0]), 3), round(57344 / float(scale[2]), 3)]


def step(layers, value):
    with te.autocast(recipe=DELAYED):
        outputs = [layer(torch.full((1, 8), float(value))) for layer in layers]
    if outputs:
        (value * sum(outputs)).sum().backward()


def _if_asked(rank, size):
    for reduce_amax, amax in ((True, size), (False, rank + 1)):
        layer, x = te.Linear(8, 8), torch.full((1, 8), rank + 1.0)
        run(layer, x, x, recipe.DelayedScaling(reduce_amax=reduce_amax))
        assert amaxes(layer) == [amax, amax]

    layers = {amax: te.Linear(8, 8) for amax in (1.0, 64.0)}
    with te.autocast(recipe=DELAYED):
        for amax in sorted(layers, reverse=rank == 1):
            layers[amax](torch.full((1, 8), amax))
    assert [amaxes(layer)[0] for layer in layers.values()] == [1, 64]


def test_ranks_share_amaxes_if_asked():
    ranks.run(2, _if_asked)


def _skipping(rank, size):
    always, skipped, idle = (te.Linear(8, 8) for _ in range(3))
    step([always] if rank == size - 1 else [always, skipped], rank + 1)
    assert (amaxes(always), amaxes(skipped)) == ([size] * 2, [size - 1] * 2)
    assert "delayed_scaling.scale" not in idle.state_dict()

    with calls_of("all_reduce") as reduce, calls_of("all_gather_single") as gather:
        step([always, skipped] if rank == 1 else [always], 10 * (rank + 1))
    assert (amaxes(always), amaxes(skipped)) == ([10 * size] * 2, [20, 20])
    assert (reduce.call_count, gather.call_count) == (2, 0)  # one for each pass
    return skipped.state_dict()["delayed_scaling.amax_history"][::2].tolist()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_a_rank_may_skip_a_layer_even_on_the_first_step(size):
    first, *others = ranks.run(size, _skipping)
    assert others == [first] * (size - 1)


def _idle(rank, size):
    layer, mine = te.Linear(8, 8), rank != size - 1
    step([layer] * mine, rank + 1)
    assert amaxes(layer) == [size - 1, 57344]  # the gradient's waits, as one rank had no backward pass
    with te.autocast(recipe=DELAYED):
        layer(torch.ones(1, 8))
    assert amaxes(layer) == [size - 1] * 2

    layer = te.Linear(8, 8)
    with te.autocast(recipe=DELAYED):
        if mine:
            layer(torch.full((1, 8), rank + 1.0)).sum().backward()
    assert amaxes(layer) == [size - 1, 1]

    if rank == 0:
        with te.autocast(recipe=DELAYED), torch.no_grad():
            layer(torch.ones(1, 8))
    dist.barrier()


def test_a_rank_may_run_no_layer_or_evaluate_alone():
    ranks.run(3, _idle)


def _backward_on_another_thread(rank, size):
    """As on a GPU."""
    layer = te.Linear(8, 8)
    with calls_of("all_reduce") as reduce, te.autocast(recipe=DELAYED), ThreadPoolExecutor(1) as thread:
        if rank == 0:
            thread.submit(layer(torch.full((1, 8), 2.0)).sum().backward).result()
            reduce.side_effect = AssertionError("the other rank makes no more collectives")
    assert amaxes(layer) == [2, 1]


def test_a_backward_pass_on_another_thread_settles_its_context():
    ranks.run(2, _backward_on_another_thread)


def _recomputed(rank, size):
    for is_reentrant in (True, False):
        layer = te.Linear(8, 8)
        step([lambda x: checkpoint(layer, x.requires_grad_(), use_reentrant=is_reentrant)], rank + 1)  # noqa: B023
        assert amaxes(layer) == [size] * 2


def test_amaxes_are_shared_under_a_checkpoint():
    ranks.run(2, _recomputed)


def _other_layers(rank, size):
    for is_before in (True, False):
        extra = [te.Linear(8, 8) for _ in range(rank * is_before)]
        first, second = te.Linear(8, 8), te.Linear(8, 8)
        extra += [te.Linear(8, 8) for _ in range(rank * (not is_before))]
        step([first, second], rank + 1)
        assert amaxes(first) == amaxes(second) == [size] * 2


def test_ranks_may_have_built_other_layers():
    with ranks.Pool(2) as pool:  # its ranks are left with unequal counts
        pool.run(_other_layers)


def _trained(rank, context, inside):
    """Gradients, and then the state, of steps whose amaxes differ by rank and by step."""
    torch.manual_seed(0)
    layers, found = [te.Linear(8, 8) for _ in range(2)], []
    torch.manual_seed(rank)
    step(layers, 1)
    with context, calls_of("all_reduce") as reduce:
        for scale in (3.0, 0.1, 40.0):
            x = torch.randn(4, 8, requires_grad=True)
            with te.autocast(recipe=DELAYED):
                loss = (layers[1](layers[0](x)) * scale * torch.randn(4, 8)).sum()
                if inside:
                    loss.backward()
            if not inside:
                loss.backward()
            found.append(x.grad)
        calls = reduce.call_count
    return calls, [*found, *(value for layer in layers for value in layer.state_dict().values())]


def _once(rank, size):
    for inside in (False, True):
        _, expected = _trained(rank, contextlib.nullcontext(), inside)
        calls, found = _trained(rank, te.share_amaxes_once(), inside)
        assert calls == 3
        assert all(map(torch.equal, found, expected))


def test_one_collective_a_step_gives_the_same_bits():
    ranks.run(2, _once)
