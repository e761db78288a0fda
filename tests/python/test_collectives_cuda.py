"""The GPU routes of collectives give the CPU's bits. Each rank has an emulated GPU, or else a real one of its own."""

import itertools
import math

import pytest
import ranks
import torch
from collective_cases import SCHEMES, assert_same, inputs
from gpus import GPUS, counter, counter_at

import nybble
import nybble.distributed as nd

EMULATED = bool(GPUS) and GPUS[0].is_emulated
pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(len(GPUS) < 3, reason="needs three GPUs, or the emulator")]
emulated = pytest.mark.skipif(not EMULATED, reason="needs the emulator")
thorough = pytest.mark.thorough


def gpu_of(rank, capability=90):
    return next(gpu for gpu in GPUS if gpu.capability == capability) if EMULATED else GPUS[rank]


def like_the_cpu(gpu, world, call, *tensors, **options):
    expected = call(*(tensor.clone() for tensor in tensors), group=world, **options)
    got = gpu.run(call, *(tensor.clone() for tensor in tensors), group=world, **options)
    assert_same(got, expected, call.__name__, options)


def all_reduces(rank, size, route, cases, capability=90):
    world, gpu = nd.Communicator(gpu_route=route), gpu_of(rank, capability)
    for (dtype, options), algorithm in itertools.product(cases, ("two_shot", "one_shot")):
        x = inputs(size, 9003, dtype)[rank]
        if options.get("scheme") in (None, "mxfp8"):
            x[8200] = math.nan
        like_the_cpu(gpu, world, nd.all_reduce, x, algorithm=algorithm, **options)
    return gpu.run(nd.explain, x[:9], group=world)


QUICK = [(torch.bfloat16, {"scheme": "nvfp4", "op": "avg"})]
REST = [
    *((torch.bfloat16, {"scheme": scheme}) for scheme in SCHEMES),
    (torch.float32, {"scheme": nybble.scheme("mxfp4", rounding="stochastic"), "seed": 3}),
    (torch.float16, {"op": "min"}),
    (torch.float32, {"op": "avg", "accumulate": "float16"}),
    (torch.float8_e5m2fnuz, {}),
]


@pytest.mark.parametrize(
    ("route", "cases"),
    [("network", QUICK), ("peer", QUICK), *(pytest.param("peer", [case], marks=thorough) for case in REST)],
)
def test_all_reduce_matches_the_cpu(route, cases):
    assert ranks.run(2, all_reduces, route, cases) == [f"{route}, one_shot"] * 2


@emulated
@thorough
@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_the_kernels_compile_for_every_chip(capability):
    ranks.run(2, all_reduces, "peer", QUICK, capability)


def others(rank, size, route):
    world, gpu = nd.Communicator(gpu_route=route), gpu_of(rank)
    x = inputs(size, size * 333, torch.bfloat16)[rank]
    for scheme in (None, "nvfp4"):
        like_the_cpu(gpu, world, nd.reduce_scatter, x[:333], x, scheme=scheme)
        like_the_cpu(gpu, world, nd.all_gather, x, x[:333], scheme=scheme)
        like_the_cpu(gpu, world, nd.broadcast, x, root=1, scheme=scheme)
        splits = {"splits": [0, 900, 99], "out_splits": [[0, 900, 99][rank]] * 3}
        like_the_cpu(gpu, world, nd.all_to_all, x.new_empty(sum(splits["out_splits"])), x, scheme=scheme, **splits)


@pytest.mark.parametrize("route", ["network", "peer"])
def test_the_other_collectives_match_the_cpu(route):
    ranks.run(3, others, route)


def through_the_switch(rank, size, capability, dtype, accumulate):
    world, gpu = nd.Communicator(gpu_route="switch"), gpu_of(rank, capability)
    x = torch.randint(-2, 3, (size, 1003))[rank].to(dtype)  # exact in any order
    like_the_cpu(gpu, world, nd.all_reduce, x, accumulate=accumulate)
    return gpu.run(nd.explain, x, group=world, accumulate=accumulate)


@emulated
@pytest.mark.parametrize(
    ("capability", "dtype", "accumulate", "route"),
    [
        (90, torch.bfloat16, "float32", "switch"),
        (100, torch.float8_e4m3fn, "float16", "switch"),
        (90, torch.float8_e4m3fn, "float16", "peer, one_shot; not switch: its instruction does not compile"),
        (89, torch.bfloat16, "float32", "peer, one_shot; not switch: on rank 0, the GPU does not support multicast"),
        (90, torch.bfloat16, "float16", "peer, one_shot; not switch: it accumulates FP8 in float16"),
        pytest.param(90, torch.float32, "float32", "switch", marks=thorough),
        pytest.param(100, torch.float16, "float32", "switch", marks=thorough),
        pytest.param(100, torch.float8_e5m2, "float16", "switch", marks=thorough),
    ],
)
def test_the_switch_is_probed_for_and_another_route_says_why(capability, dtype, accumulate, route):
    for explained in ranks.run(2, through_the_switch, capability, dtype, accumulate):
        if "cannot copy a file descriptor" in explained:
            pytest.skip(explained)
        assert explained.startswith(route)


def without_peer_access(rank, size):
    world, x = nd.Communicator(gpu_route="switch"), inputs(size, 100, torch.bfloat16)[rank]
    counter("refuses peers").value = rank == 1
    like_the_cpu(gpu_of(rank), world, nd.all_reduce, x)
    counter("refuses peers").value = 0
    return gpu_of(rank).run(nd.explain, x, group=world)


@emulated
def test_one_rank_without_peer_access_sends_all_to_the_network():
    for explained in ranks.run(3, without_peer_access):
        assert explained.startswith("network, one_shot; not peer: on rank 1, cuIpcOpenMemHandle failed")


def many_ranks(rank, size):
    like_the_cpu(gpu_of(rank), None, nd.all_reduce, inputs(size, 100, torch.bfloat16)[rank])


@emulated
@pytest.mark.slow
def test_more_ranks_than_a_kernel_lists():
    with ranks.Pool(18) as pool:
        pool.run(many_ranks)


def while_capturing(rank, size):
    world, x = nd.Communicator(gpu_route="peer"), inputs(size, 100, torch.bfloat16)[rank]
    with counter_at("capturing", 1), pytest.raises(ValueError, match="cannot be captured in a CUDA graph"):
        gpu_of(rank).run(nd.all_reduce, x.clone(), group=world)
    like_the_cpu(gpu_of(rank), world, nd.all_reduce, x)


@emulated
def test_a_route_that_a_replay_would_get_wrong_is_refused_during_a_capture():
    ranks.run(3, while_capturing)
