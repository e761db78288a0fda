"""The back end "nybble" against Gloo, and DDP and FSDP2 with narrow gradients against one process."""

import copy
import re
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist
from collective_cases import inputs
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import nybble.distributed as nd

pytestmark = pytest.mark.cpu_only
backends = pytest.mark.parametrize("backend", ["nybble", "gloo"])


def every_call(rank, size):
    def mine(dtype=torch.float32):
        return (torch.arange(6) + 3 * rank + 1).to(dtype)

    results = []

    def record(call, out, *arguments, **options):
        call(out, *arguments, **options)
        results.append([part.tolist() for part in out])

    for dtype in (torch.float32, torch.float64, torch.int32):
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
            record(dist.all_reduce, mine(dtype), op)
        record(dist.reduce_scatter_tensor, torch.empty(2, dtype=dtype), mine(dtype))
        record(dist.all_gather_into_tensor, torch.empty(18, dtype=dtype), mine(dtype))
        record(dist.all_gather, [mine(dtype) for _ in range(size)], mine(dtype))
        record(dist.broadcast, mine(dtype), 2)
        record(dist.all_to_all_single, mine(dtype).repeat(2)[: 3 * rank + 3], mine(dtype), [rank + 1] * 3, [1, 2, 3])
    record(dist.all_reduce, mine(torch.int64), dist.ReduceOp.BXOR)
    record(dist.reduce_scatter, torch.empty(2), list(mine().chunk(3)))
    dist.all_to_all_single(expected := torch.empty(6), mine())  # Gloo's own all_to_all is recent
    if dist.get_backend() == "nybble":
        dist.all_to_all(list((exchanged := torch.empty(6)).chunk(3)), list(mine().chunk(3)))
        assert torch.equal(exchanged, expected)
    record(dist.scatter, torch.empty(2), list(mine().chunk(3)) if rank == 1 else None, 1)
    dist.reduce(total := mine(), 1)
    dist.all_gather_object(objects := [None] * size, {"rank": rank})
    dist.all_reduce(sparse := mine().to_sparse())
    work = dist.all_reduce(mine(), async_op=True)
    dist.barrier()
    pair = dist.new_group([0, 2])
    if rank != 1:
        record(dist.all_reduce, mine(), group=pair)
        record(dist.send if rank else dist.recv, mine(), 2 - rank)
    mesh = init_device_mesh("cpu", (size,))
    sharded = distribute_tensor(mine(), mesh, [Shard(0)])
    partial = type(sharded).from_local(mine(), mesh, [Partial()])
    others = [partial.redistribute(placements=[to]).to_local() for to in (Replicate(), Shard(0))]
    others += [sharded.full_tensor(), sparse.to_dense(), work.get_future().wait()[0], total * (rank == 1)]
    return results, objects, [other.tolist() for other in others]


def test_the_back_end_gives_what_gloo_gives():
    assert ranks.run(3, every_call, backend="nybble") == ranks.run(3, every_call, backend="gloo")


def model_and_gradients(size):
    """A model, each rank's batch, and the mean gradient."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 100), torch.nn.GELU(), torch.nn.Linear(100, 10))
    batches = torch.randn(size, 16, 64)
    return model, batches, torch.autograd.grad(model(batches).square().mean(), list(model.parameters()))


def relative_error(got, expected):
    got, expected = (torch.cat([part.flatten() for part in parts]) for parts in (got, expected))
    return ((got - expected).norm() / expected.norm()).item()


def train_ddp(rank, size):
    model, batches, expected = model_and_gradients(size)
    errors = []
    for hook in (None, nd.ddp_hook(None), nd.ddp_hook("mxfp8")):
        ddp = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.002)
        if hook:
            ddp.register_comm_hook(None, hook)
        for _ in range(2):  # the second step has several buckets
            ddp.zero_grad()
            ddp(batches[rank]).square().mean().backward()
        errors.append(relative_error([parameter.grad for parameter in ddp.parameters()], expected))
    return errors


@backends
def test_ddp_averages_gradients(backend):
    first, *others = ranks.run(3, train_ddp, backend=backend)

    assert others == [first] * 2
    assert max(first[:2]) < 1e-6
    assert 0.01 < first[2] < 0.06


def train_fsdp(rank, size, shape):
    model, batches, expected = model_and_gradients(size)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    errors = []
    for options in ({"gradients": None}, {}, {"gradients": None, "weights": "mxfp8"}):
        sharded = copy.deepcopy(model)
        for module in (sharded[0], sharded):
            fully_shard(module, mesh=mesh)
        nd.compress_fsdp(sharded, **options)(batches[rank]).square().mean().backward()
        errors.append(relative_error([parameter.grad.full_tensor() for parameter in sharded.parameters()], expected))
        assert sharded[0].weight.full_tensor().equal(model[0].weight)
    return errors


@pytest.mark.parametrize(("shape", "backend"), [((3,), "gloo"), ((3,), "nybble"), ((2, 2), "nybble")])
def test_fsdp_sends_narrow_gradients_and_weights(shape, backend):
    for plain, gradients, weights in ranks.run(torch.Size(shape).numel(), train_fsdp, shape, backend=backend):
        assert plain < 1e-6
        assert 0.005 < gradients < 0.06
        assert 0.005 < weights < 0.1


def bytes_sent(rank, size):
    sent, exchange = [], nd.networks.GroupNetwork.exchange
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            nd.networks.GroupNetwork,
            "exchange",
            lambda self, parts, *rest: (sent.extend(map(len, parts)), exchange(self, parts, *rest)),
        )
        world = nd.Communicator(shared_memory=False)
    x = inputs(size, 3 << 16, torch.bfloat16)[rank]
    shares = []
    for scheme in (None, "mxfp8", "nvfp4"):
        sent.clear()
        nd.all_reduce(x.clone(), scheme, world)
        shares.append(sum(sent) / (x.nbytes * 2 * (size - 1) / size))
    return shares


def test_a_network_carries_only_codes_and_scales():
    assert ranks.run(3, bytes_sent) == [pytest.approx([1, 33 / 64, 9 / 32], abs=1e-3)] * 3


def documented_programs(rank, size):
    page = (Path(__file__).parents[2] / "docs" / "collectives.md").read_text(encoding="utf-8")
    program = "".join(re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL))
    exec(re.sub(r"dist.init_process_group.*", "", program), namespace := {})
    return namespace["received"].sum().item()


def test_the_documented_programs_run():
    assert ranks.run(2, documented_programs, backend="nybble") == [1024] * 2
