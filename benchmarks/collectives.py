"""Collectives of float32 on one host, from Python.

torchrun --standalone --nproc-per-node 2 benchmarks/collectives.py    # the back end "nybble" against Gloo
mpirun -n 2 python benchmarks/collectives.py                          # nd.all_reduce against mpi4py
"""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from timing import Work, report

import nybble.distributed as nd

SIZES = [1 << shift for shift in (10, 13, 16, 18, 20, 22, 24, 26)]
PRIME_SHARES = [1021, 500_009]


def race_together(contenders: Mapping[str, Work], calls: int, rounds: int = 7) -> dict[str, float]:
    """Like `timing.race`, but every rank makes the same number of calls."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            work()
            began = time.perf_counter()
            for _ in range(calls):
                work()
            times[name].append((time.perf_counter() - began) / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def row(name: str, nbytes: int, ours: Work, theirs: Work, budget: int) -> list[str]:
    seconds = race_together({"ours": ours, "theirs": theirs}, max(budget // (nbytes + 65536), 3))
    return [
        f"{name}, {nbytes >> 10} KiB",
        *(f"{s * 1e6:.1f}" for s in seconds.values()),
        f"{seconds['theirs'] / seconds['ours']:.2f}x",
    ]


def calls_on(x: torch.Tensor) -> dict[str, Callable[..., object]]:
    out, share = torch.empty_like(x), x.new_zeros(len(x) // dist.get_world_size())
    return {
        "all_reduce": functools.partial(dist.all_reduce, x),
        "reduce_scatter": functools.partial(dist.reduce_scatter_tensor, share, x),
        "all_gather": functools.partial(dist.all_gather_into_tensor, out, share),
        "all_to_all": functools.partial(dist.all_to_all_single, out, x),
        "broadcast": functools.partial(dist.broadcast, x, 0),
    }


def against_gloo() -> None:
    dist.init_process_group("nybble")
    gloo = dist.new_group(backend="gloo")
    rows = []
    for nbytes in [*SIZES, *(4 * count * dist.get_world_size() for count in PRIME_SHARES)]:
        for name, call in calls_on(torch.zeros(nbytes // 4)).items():
            if name == "all_reduce" or nbytes not in SIZES:
                rows.append(row(name, nbytes, call, functools.partial(call, group=gloo), 4 << 20))
    if dist.get_rank() == 0:
        report("torch.distributed", ["Call", "nybble, us", "Gloo, us", "ratio"], rows)
    dist.destroy_process_group()


def against_mpi() -> None:
    from mpi4py import MPI

    world = nd.Communicator(MPI.COMM_WORLD)
    rows = []
    for nbytes in SIZES:
        x = torch.zeros(nbytes // 4)
        rows.append(
            row(
                "all_reduce",
                nbytes,
                lambda x=x: nd.all_reduce(x, group=world),
                lambda array=x.numpy(): MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array),  # noqa: B008
                32 << 20,
            )
        )
    if world.rank == 0:
        report("nybble.distributed", ["Call", "nybble, us", "mpi4py, us", "ratio"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    against_gloo() if "RANK" in os.environ else against_mpi()
