"""Collectives give their definition, bit for bit, on every transport. The back end "nybble" is shared memory."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import ranks
import torch
import torch.distributed as dist
from collective_cases import SCHEMES, all_reduced, assert_same, inputs, reduced, rounded, rounded_in_shards

import nybble
import nybble.distributed as nd

pytestmark = pytest.mark.cpu_only
ALGORITHMS = ("one_shot", "two_shot")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LONG = 40_001  # several frames for each rank
everywhere = pytest.mark.parametrize(("size", "backend"), [(2, "nybble"), (3, "nybble"), (4, "nybble"), (3, "gloo")])
on_three = pytest.mark.parametrize("backend", ["nybble", "gloo"])


def any_count_with_guards(rank, size):
    assert nd.explain(torch.ones(1)).startswith("shared memory" if dist.get_backend() == "nybble" else "network")
    for count, scheme, algorithm in itertools.product((0, 1, 7, 129, 1003), (None, "mxfp8", "nvfp4"), ALGORITHMS):
        xs = inputs(size, count, torch.bfloat16)
        source, target = (torch.full((count + 65,), 7, dtype=torch.bfloat16) for _ in range(2))
        x, out = source[1 : count + 1].copy_(xs[rank]), target[1 : count + 1]

        nd.all_reduce(x, scheme, algorithm=algorithm, out=out)
        assert_same(x, xs[rank])
        nd.all_reduce(x, scheme, algorithm=algorithm)

        for buffer in (source, target):
            assert_same(buffer[1 : count + 1], all_reduced(xs, scheme), count, scheme, algorithm)
            assert buffer[0] == 7
            assert (buffer[count + 1 :] == 7).all()


@everywhere
def test_any_count_works_and_nothing_around_it_is_touched(size, backend):
    ranks.run(size, any_count_with_guards, backend=backend)


def sums_of_256_and_ones(rank, size):
    def total(first, **options):
        return nd.all_reduce(torch.tensor([1.0 if rank else first], dtype=torch.bfloat16), **options).item()

    return total(256), nd.all_reduce(torch.tensor(1.0 if rank else 2048.0), accumulate="float16").item()


def test_sums_are_float32_and_round_once_unless_float16_is_asked_for():
    assert ranks.run(4, sums_of_256_and_ones, backend="nybble") == [(260, 2048)] * 4


def every_wire_format(rank, size):
    cases = [(scheme, LONG) for scheme in [None] * 3 + SCHEMES]
    cases += [(scheme, 600_001) for scheme in (None, "mxfp8", "fp8")]  # more than a round of shared memory
    for (scheme, count), dtype in zip(cases, itertools.cycle(DTYPES)):
        xs = inputs(size, count, dtype)
        expected = all_reduced(xs, scheme, "avg")
        for algorithm in ALGORITHMS:
            assert_same(nd.all_reduce(xs[rank].clone(), scheme, op="avg", algorithm=algorithm), expected, scheme)


@everywhere
def test_every_scheme_is_a_wire_format_under_both_algorithms(size, backend):
    ranks.run(size, every_wire_format, backend=backend)


def every_reduction(rank, size):
    before = nybble.cpu.target()
    cases = [("sum", "float32"), ("avg", "float16"), ("max", "float32"), ("min", "float32")]
    for target, dtype in zip(nybble.cpu.targets() * 2, itertools.cycle(DTYPES)):
        nybble.cpu.set_target(target)
        for (op, accumulate), scheme in itertools.product(cases, (None, "mxfp4")):
            xs = inputs(size, 5003, dtype)
            xs[1][5], xs[0][4000], xs[2][5002] = math.nan, math.inf, -math.inf
            got = nd.all_reduce(xs[rank].clone(), scheme, op=op, accumulate=accumulate)
            assert_same(got, all_reduced(xs, scheme, op, accumulate), target, dtype, op, scheme)
            assert got[5].isnan()
    nybble.cpu.set_target(before)


def test_every_reduction_keeps_nans_on_every_instruction_set():
    ranks.run(3, every_reduction, backend="nybble")


def bare_fp8(rank, size):
    dtypes = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "e4m3fnuz": torch.float8_e4m3fnuz}
    for format, accumulate in itertools.product([*dtypes, "e5m2fnuz", "e4m3b15"], ("float32", "float16")):
        codes = [torch.randint(256, (9001,), dtype=torch.uint8) for _ in range(size)]
        total = reduced([nybble.decode(each, format) for each in codes], accumulate=accumulate)
        mine, options = (
            (codes[rank].view(dtypes[format]), {}) if format in dtypes else (codes[rank], {"format": format})
        )

        got = nd.all_reduce(mine, accumulate=accumulate, **options).view(torch.uint8)

        assert_same(nybble.decode(got, format), nybble.decode(nybble.encode(total, format), format), format)


@on_three
def test_fp8_tensors_travel_as_they_are(backend):
    ranks.run(3, bare_fp8, backend=backend)


def stochastic(rank, size, algorithm):
    scheme = nybble.scheme("nvfp4", rounding="stochastic")
    same = torch.full((LONG,), 0.7).index_fill(0, torch.arange(0, LONG, 16), 6)
    by_rank = nd.all_gather(torch.empty(size, LONG), same, scheme)
    by_step = nd.all_gather(torch.empty(size, LONG), same, scheme)
    assert not by_rank[0].equal(by_rank[1])
    assert not by_rank.equal(by_step)
    total = nd.all_reduce(same.clone(), scheme, algorithm=algorithm, seed=5)
    assert (total - size * same).mean().abs() < 0.01  # rounding to nearest would be off by 0.56
    return total


def test_stochastic_rounding_is_unbiased_and_the_same_on_every_route():
    routes = itertools.product(ALGORITHMS, ("nybble", "gloo"))
    results = [got for algorithm, backend in routes for got in ranks.run(3, stochastic, algorithm, backend=backend)]

    assert all(got.equal(results[0]) for got in results)


def the_other_collectives(rank, size):
    for scheme, count in [
        *itertools.product((None, "mxfp8", "fp8", nybble.scheme("nvfp4", hadamard=True)), (0, 77, 5001)),
        ("fp8", 270_001),
        (None, 270_001),
    ]:
        xs = inputs(size, size * count, torch.bfloat16)
        shards = [rounded_in_shards(x, [count] * size, scheme)[rank] for x in xs]
        own = xs[rank].clone()
        got = nd.reduce_scatter(own[rank * count : (rank + 1) * count], own, scheme, op="avg")
        assert_same(got, reduced(shards, "avg").bfloat16(), "reduce_scatter", scheme, count)

        got = nd.all_to_all(own.copy_(xs[rank]), own, scheme=scheme)
        assert_same(got, torch.cat(shards).bfloat16(), "all_to_all", scheme, count)

        nd.all_gather(own, own[rank * count : (rank + 1) * count].copy_(xs[rank][:count]), scheme)
        assert_same(own, torch.cat([rounded(x[:count], scheme) for x in xs]).bfloat16(), "all_gather", scheme, count)

        got = nd.broadcast(xs[rank].clone(), size - 1, scheme)
        assert_same(got, rounded(xs[-1], scheme).bfloat16(), "broadcast", scheme, count)
        nd.barrier()


@everywhere
def test_the_other_collectives_give_their_definitions_in_place(size, backend):
    ranks.run(size, the_other_collectives, backend=backend)


def uneven_all_to_all(rank, size):
    rows = [[0, 900, 3], [0, 0, 0], [5, 1, 4000]]
    received = [row[rank] for row in rows]
    for scheme, dtype in ((None, torch.int64), (None, torch.float16), ("nvfp4", torch.float32)):
        xs = [inputs(size, sum(row) * 24, dtype)[sender] for sender, row in enumerate(rows)]
        parts = [rounded_in_shards(x, [24 * n for n in row], scheme)[rank] for x, row in zip(xs, rows, strict=True)]
        out = torch.empty(sum(received), 24, dtype=dtype)

        nd.all_to_all(out, xs[rank].view(-1, 24), received, rows[rank], scheme)

        assert_same(out.view(-1), torch.cat(parts).to(dtype))


@on_three
def test_all_to_all_takes_uneven_and_empty_splits(backend):
    ranks.run(3, uneven_all_to_all, backend=backend)


def any_array(rank, size):
    xs = [x.view(6, 50) for x in inputs(size, 300)]
    expected = all_reduced([x.T.contiguous() for x in xs], "mxfp8").view(50, 6)
    assert_same(nd.all_reduce(xs[rank].clone().T, "mxfp8"), expected)
    assert_same(nd.all_reduce(torch.nn.Parameter(torch.ones(3))).detach(), torch.full((3,), 3.0))
    for dtype in (np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        array = np.ones((4, 4), dtype)
        nd.all_reduce(array[:, ::2])
        assert array.astype(float).tolist() == [[3, 1, 3, 1]] * 4
    flags = nd.all_gather(torch.empty(size, dtype=torch.bool), torch.tensor(rank == 1))
    assert flags.tolist() == [False, True, False]
    assert nd.broadcast(torch.tensor([[rank, 0], [rank, 0]])[:, 0], 2).tolist() == [2, 2]
    assert nd.all_reduce(torch.empty(3, device="meta")).is_meta
    alone = [dist.new_group([each]) for each in range(size)][rank]
    assert_same(nd.all_reduce(xs[0].clone(), "nvfp4", alone).view(-1), all_reduced(xs[:1], "nvfp4"))


@on_three
def test_any_array_and_any_group_works(backend):
    ranks.run(3, any_array, backend=backend)


def compiled(rank, size):
    scheme = nybble.scheme("mxfp8", format="e5m2")

    def step(x):
        total = nd.all_reduce(x * 2, scheme, dist.group.WORLD, "avg")
        return nd.broadcast(nd.all_to_all(torch.empty_like(x), total + x, scheme="nvfp4"), 1)

    x = inputs(size, 128)[rank]
    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager")(x), step(x))


def test_collectives_compile():
    ranks.run(2, compiled, backend="nybble")


def ring_of_channels(rank, size):
    world = nd.Communicator()
    after, before = world.channel((rank + 1) % size, 4000), world.channel((rank - 1) % size, 4000)
    for step in range(20):
        after.put(torch.full((999,), 100.0 * step + rank), offset=4)
        after.signal()
        before.wait()
        assert before.window.view(torch.float32).tolist() == [0] + [100 * step + (rank - 1) % size] * 999
        assert after.get(torch.empty(1), offset=3996).item() == 100 * step + rank
        before.signal()
        after.wait()
    with pytest.raises(nd.CollectiveError, match=rf"wait: rank {(rank + 1) % size} did not answer within 0.01 s"):
        after.wait(0.01)
    with pytest.raises(nybble.ShapeError, match="x has 8 bytes and offset is 3996"):
        after.put(torch.ones(2), 3996)
    nd.barrier(world)


@on_three
def test_channels_put_get_signal_and_wait(backend):
    ranks.run(3, ring_of_channels, backend=backend)


def bad_arguments(rank, size):
    x = torch.ones(6)
    refusals = [
        (lambda: nd.all_reduce(x, "mxfp9"), "unknown scheme 'mxfp9'"),
        (lambda: nd.all_reduce(x, ["mxfp8"]), "scheme is a list"),
        (lambda: nd.all_reduce(x, op="product"), "unknown op 'product'"),
        (lambda: nd.all_reduce(x, algorithm="ring"), "unknown algorithm 'ring'"),
        (lambda: nd.all_reduce(x, accumulate="bfloat16"), "accumulate is bfloat16, expected float32 or float16"),
        (lambda: nd.all_reduce(x, op="max", accumulate="float16"), "op 'max' adds nothing up"),
        (lambda: nd.all_reduce(x, seed=-1), "seed is -1"),
        (lambda: nd.all_reduce(x, group="world"), "group is a str"),
        (lambda: nd.all_reduce([1.0]), "t is a list"),
        (lambda: nd.all_reduce(x.long()), "is torch.int64"),
        (lambda: nd.all_reduce(x.byte()), "x is uint8"),
        (lambda: nd.all_reduce(x.byte(), format="e2m1"), "format is e2m1, expected an FP8 format"),
        (lambda: nd.all_reduce(x.to(torch.float8_e5m2), "mxfp8"), "already FP8"),
        (lambda: nd.all_reduce(x, out=x.half()), "out is torch.float16"),
        (lambda: nd.all_gather(torch.ones(11), x), r"out has shape \[11\].*expected 12"),
        (lambda: nd.reduce_scatter(torch.ones(2), x[:5]), "expected a multiple of the 2 ranks"),
        (lambda: nd.all_to_all(x.clone(), x, splits=[7, -1]), r"splits is \[7, -1\]"),
        (lambda: nd.broadcast(x, 2), "root is 2, expected 0 to 1"),
        (lambda: nd.Communicator(timeout=0), "timeout is 0 s"),
        (lambda: nd.Communicator(shared_memory=False).channel(1 - rank, 8), "it needs shared memory"),
        (lambda: nd.compress_fsdp(torch.nn.Linear(2, 2)), "no sharded module"),
    ]
    for call, message in refusals:
        with pytest.raises(nybble.NybbleError, match=message):
            call()
    assert nd.all_reduce(x).tolist() == [2] * 6
    return nd.explain(x), nd.explain(torch.ones(LONG), "mxfp8", nd.Communicator(shared_memory=False))


def test_bad_arguments_are_refused_by_name():
    assert ranks.run(2, bad_arguments, backend="nybble")[0] == ("shared memory, one_shot", "network, two_shot")
