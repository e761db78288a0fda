"""Runs test bodies on several ranks. A pool starts once, by forks of a server that has already imported PyTorch.

def body(rank, size, *arguments):  # at the top level of a module, with the default process group set up
    ...

results = ranks.run(3, body, *arguments, backend="gloo")
"""

import datetime
import functools
import multiprocessing.connection
import pickle
import tempfile
import time
import traceback

import torch
import torch.distributed as dist

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    ["nybble.distributed", "nybble.pytorch", "pytest", "torch._dynamo", "torch.distributed.fsdp"]
)
PATIENCE = 300  # seconds, which only a hang reaches, however busy the machine


def _serve(connection, rank, size, backend, store, timeout):
    torch.set_num_threads(1)
    dist.init_process_group(
        backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=datetime.timedelta(seconds=timeout)
    )
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        try:
            body, arguments = pickle.loads(request)
            torch.manual_seed(0)
            reply = pickle.dumps((None, body(rank, size, *arguments)))
        except BaseException:
            reply = pickle.dumps((traceback.format_exc(), None))
        connection.send_bytes(reply)


class Pool:
    """Ranks of its own, for a test that breaks them. Others share those of `run`."""

    def __init__(self, size, backend="gloo", timeout=PATIENCE):
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = _SERVER.Pipe()
            arguments = (theirs, rank, size, backend, f"{self.folder.name}/store", timeout)
            self.processes.append(_SERVER.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.connections.append(ours)

    def run(self, body, *arguments, awaited=None):
        """What `body` returns on each rank, or on those in `awaited`. Raises the first failure."""
        for connection in self.connections:
            connection.send_bytes(pickle.dumps((body, arguments)))
        pending = {self.connections[rank]: rank for rank in awaited or range(len(self.connections))}
        results, deadline = {}, time.monotonic() + PATIENCE
        while pending:
            ready = multiprocessing.connection.wait(pending, deadline - time.monotonic())
            assert ready, f"ranks {sorted(pending.values())} hang"
            rank = pending.pop(ready[0])
            try:
                failure, results[rank] = pickle.loads(ready[0].recv_bytes())
            except (EOFError, ConnectionError):
                failure = "its process ended"
            assert failure is None, f"on rank {rank}: {failure}"
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.connections = []
        self.folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@functools.cache
def _shared(size, backend):
    return [Pool(size, backend)]


def run(size, body, *arguments, backend="gloo"):
    """The list of what `body(rank, size, *arguments)` returns on each rank. Every rank starts from seed 0."""
    slot = _shared(size, backend)
    if not slot[0].connections:
        slot[0] = Pool(size, backend)
    try:
        return slot[0].run(body, *arguments)
    except BaseException:
        slot[0].close()  # its ranks may be out of step
        raise
