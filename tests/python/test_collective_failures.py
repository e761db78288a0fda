"""A rank that fails gives the others an error that names it, and leaves nothing behind."""

import os
import signal
import stat
import time
from pathlib import Path

import pytest
import ranks
import torch
import torch.distributed as dist

import nybble.distributed as nd

pytestmark = pytest.mark.cpu_only
transports = pytest.mark.parametrize("backend", ["nybble", "gloo"])


def disagree(rank, size):
    x = torch.ones(128)
    odd = rank == 1
    cases = [
        (lambda: nd.all_reduce(x[:64] if odd else x), "all_reduce: rank 1 called all_reduce of 64 float32, expected"),
        (lambda: nd.all_reduce(x, "nvfp4" if odd else "mxfp8"), "rank 1 called all_reduce of 128 float32 as nvfp4"),
        (lambda: nd.all_reduce(x, op="max" if rank == 0 else "sum"), "rank 0 called .* op max"),
        (lambda: nd.barrier() if odd else nd.all_reduce(x), "rank 1 called barrier, expected all_reduce"),
        (lambda: nd.broadcast(x, 2 if odd else 0), "broadcast: rank 1 called .* root 2"),
        (
            lambda: nd.all_to_all(x[:3], x[3:6], [0, 2, 1] if odd else None),
            "sends 1 elements to rank 1, which expects 0",
        ),
    ]
    for call, message in cases:
        with pytest.raises(nd.CollectiveError, match=message):
            call()
    return nd.all_reduce(x).unique().item()


@transports
def test_ranks_that_disagree_all_learn_it_and_can_go_on(backend):
    assert ranks.run(3, disagree, backend=backend) == [3] * 3


def lose_a_rank(rank, size, how, timeout):
    """Rank 1 fails once the others have passed the barrier."""
    shared_memory = dist.get_backend() == "nybble"
    world = nd.Communicator(shared_memory=shared_memory, timeout=timeout)
    if rank == 1:
        for peer in (0, 2):
            dist.recv(torch.empty(1), peer)
        time.sleep(0.05)
        os.kill(os.getpid(), how)
        time.sleep(ranks.PATIENCE)
    dist.isend(torch.empty(1), 1).wait()
    began = time.monotonic()
    with pytest.raises(nd.CollectiveError) as first:
        nd.all_reduce(torch.ones(100_000), "mxfp8", world)
    with pytest.raises(nd.CollectiveError, match="out of step since an earlier call failed: rank 1"):
        nd.barrier(world)
    return str(first.value), time.monotonic() - began


@transports
def test_a_killed_rank_is_named_long_before_the_timeout(backend):
    with ranks.Pool(3, backend) as pool:
        for message, seconds in pool.run(lose_a_rank, signal.SIGKILL, 200, awaited=[0, 2]):
            assert message.startswith("all_reduce: rank 1 has ended")
            assert seconds < 100


def exit_before_the_first_call(rank, size):
    dist.barrier()
    if rank == 2:
        time.sleep(0.05)
        os._exit(0)
    with pytest.raises(nd.CollectiveError, match="all_reduce: rank 2 has ended"):
        nd.all_reduce(torch.ones(128))


@transports
def test_a_rank_that_exits_before_the_first_call_is_named(backend):
    with ranks.Pool(3, backend) as pool:
        pool.run(exit_before_the_first_call, awaited=[0, 1])


@transports
def test_a_stuck_rank_is_named_at_the_timeout(backend):
    for timeout in (1, 10):  # a busy machine can hold a healthy rank up for longer than the first
        with ranks.Pool(3, backend) as pool:
            try:
                for message, seconds in pool.run(lose_a_rank, signal.SIGSTOP, timeout, awaited=[0, 2]):
                    assert message == f"all_reduce: rank 1 did not answer within {timeout} s"
                    assert timeout - 0.1 < seconds < 2 * timeout
                return
            except AssertionError:
                if timeout == 10:
                    raise


def interrupt_a_wait(rank, size):
    world = nd.Communicator()
    if rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(KeyboardInterrupt):
            nd.barrier(world)
    dist.barrier()
    if rank == 1:
        nd.barrier(world)  # which rank 0 had entered
        with pytest.raises(nd.CollectiveError, match="barrier: rank 0 has given up"):
            nd.barrier(world)


def test_an_interrupt_ends_a_wait_and_the_others_hear_of_it():
    ranks.run(2, interrupt_a_wait, backend="nybble")


def segments(rank, size):
    nd.all_reduce(torch.ones(1))
    links = [link for link in Path("/proc/self/fd").iterdir() if "nybble-" in os.path.realpath(link)]
    return [(os.readlink(link), stat.S_IMODE(link.stat().st_mode), link.stat().st_nlink) for link in links]


def test_shared_memory_is_private_and_has_no_name_to_leave_behind():
    with ranks.Pool(2, "nybble") as pool:
        [(name, mode, names)], of_the_other = pool.run(segments)

    assert of_the_other == [(name, mode, names)]
    assert name.startswith("/memfd:")
    assert (mode, names) == (0o600, 0)
    assert not [*Path("/dev/shm").glob("*nybble*")]
