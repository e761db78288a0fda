"""Operations and optimizers across two processes. One pair serves every check, as it is slow to start."""

import copy

import pytest
import torch
from support import assert_same
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import nybble.pytorch as te
from nybble.pytorch import ops


def check_collectives_and_their_gradients(rank):
    cases = [
        (ops.AllReduce(), [3, 30], [1 + rank, 2 + rank]),
        (ops.AllGather(), [1, 10, 2, 20], [3 + 4 * rank, 5 + 4 * rank]),
        (ops.ReduceScatter(), [[3, 30][rank]], [1, 2]),
    ]
    for operation, values, gradient in cases:
        x = (torch.tensor([1.0, 10.0]) * (rank + 1)).requires_grad_()
        y = operation(x)
        y.backward(torch.arange(len(y)) + 1.0 + rank)
        assert (y.tolist(), x.grad.tolist()) == (values, gradient)
    with pytest.raises(ValueError, match="size of tp_group is 2"):
        ops.Linear(4, 4, tensor_parallel_mode="row", device="cpu")


def check_that_sharding_changes_no_update(make_optimizer):
    torch.manual_seed(0)
    whole = te.Linear(8, 5, params_dtype=torch.bfloat16, device="cpu")
    sharded = fully_shard(copy.deepcopy(whole), mesh=init_device_mesh("cpu", (2,)))
    x = torch.randn(4, 8, dtype=torch.bfloat16)
    for layer in (whole, sharded):
        optimizer = make_optimizer(layer.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            with te.autocast():
                layer(x).square().sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
    assert whole.bias.any()
    assert_same(sharded.weight.full_tensor(), whole.weight)


def on_rank(rank, store):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    check_collectives_and_their_gradients(rank)
    check_that_sharding_changes_no_update(lambda p: te.optimizers.FusedAdam(p, master_weights=True))
    check_that_sharding_changes_no_update(lambda p: te.optimizers.FusedSGD(p, 0.01, momentum=0.9))
    torch.distributed.destroy_process_group()


@pytest.mark.cpu_only
def test_collectives_and_sharded_optimizers(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(on_rank, (tmp_path / "store",), nprocs=2)
