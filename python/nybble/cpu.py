"""The instruction set that CPU kernels run on."""

from nybble import _core
from nybble._arguments import check_type


def targets() -> list[str]:
    """Those of "avx512_bf16", "avx512", "avx2", "neon" and "portable" that this processor can run, best first."""
    return _core.cpu_targets()


def target() -> str:
    """The one in use: the best, unless `set_target` or the environment variable NYBBLE_CPU_TARGET names another."""
    return _core.cpu_target()


def set_target(name: str) -> None:
    """For tests and benchmarks. It holds for the whole process, so call it while no operation runs."""
    check_type("name", name, str)
    _core.set_cpu_target(name)


def threads() -> int:
    """The most threads that an operation uses. `torch.set_num_threads` and OMP_NUM_THREADS set it."""
    return _core.cpu_threads()
