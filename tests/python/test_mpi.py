"""Collectives over MPI, from C++ and through mpi4py. Each test needs what it names, and is skipped without it."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest
from gpus import BUILD

pytestmark = [pytest.mark.cpu_only, pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")]
PROGRAM = BUILD / "benchmarks" / "cpp" / "nybble_collectives"
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
}


def mpirun(size, *command):
    subprocess.run(["mpirun", "-n", str(size), *command], env=OPEN_MPI | os.environ, check=True, timeout=300)


@pytest.mark.skipif(not PROGRAM.exists(), reason="needs MPI's headers at build time")
@pytest.mark.parametrize("flags", [[], ["--network"]])
def test_cpp_agrees_with_mpi(flags):
    mpirun(3, PROGRAM, "--check", *flags)


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="needs mpi4py")
def test_an_mpi4py_communicator_is_a_transport():
    mpirun(2, sys.executable, "-m", "mpi4py", __file__)


def on_each_rank():
    from collective_cases import all_reduced, assert_same, inputs
    from mpi4py import MPI

    import nybble.distributed as nd

    for shared_memory in (True, False):
        world = nd.Communicator(MPI.COMM_WORLD, shared_memory=shared_memory)
        assert world.uses_shared_memory == shared_memory
        for scheme in (None, "nvfp4"):
            xs = inputs(world.size, 100_003)
            assert_same(nd.all_reduce(xs[world.rank].clone(), scheme, world), all_reduced(xs, scheme))
        with pytest.raises(nd.CollectiveError, match="rank 1 called all_reduce of 1 float32"):
            nd.all_reduce(xs[0][: world.rank], group=world)


if __name__ == "__main__":
    on_each_rank()
