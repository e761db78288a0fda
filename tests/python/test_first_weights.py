"""Ranks that share one seed start their shards of a layer unlike, and all else alike."""

import pytest
import ranks
import torch
import torch.distributed as dist

import nybble.pytorch as te

pytestmark = pytest.mark.cpu_only


def _built(rank, size, knows_group):
    shared = {"tp_group": dist.group.WORLD} if knows_group else {"tp_size": size}
    mlp = te.LayerNormMLP(16, 32, set_parallel_mode=True, **shared)
    whole = te.Linear(16, 16, **shared)
    return [x.tolist() for x in (mlp.fc1_weight, mlp.fc2_weight, whole.weight, torch.rand(1))]


@pytest.mark.parametrize("knows_group", [True, False])
def test_shards_start_unlike_without_a_tracker(knows_group):
    first, second = ranks.run(2, _built, knows_group)

    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, True, True]
    assert ranks.run(2, _built, knows_group) == [first, second]
