"""Users' kernels: the first call, a launch, and whole kernels without a GPU, against numba-cuda's simulator."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import numpy as np
import torch
from timing import race, report

import nybble
from nybble import jit

os.environ["NUMBA_ENABLE_CUDASIM"] = "1"
try:
    from numba import cuda, float32
except ImportError:
    sys.exit("This needs its peer: pip install numba-cuda")

SOURCE = r"""
__global__ void axpy(float* y, const float* x, float a, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y[i] += a * x[i];
}
__global__ void block_sums(float* y, const float* x, float a, int n) {
  __shared__ float sums[128];
  const int t = threadIdx.x;
  sums[t] = a * x[blockIdx.x * 128 + t];
  for (int span = 64; span > 0; span /= 2) {
    __syncthreads();
    if (t < span) sums[t] += sums[t + span];
  }
  if (t == 0) y[blockIdx.x] = sums[0];
}
"""

# In a process of its own, so that nothing is loaded yet but what the first lines load.
FIRST_CALL = """
import sys, time
from nybble import jit
source, arch = sys.argv[1:]
if arch != "cpu":
    jit.compile("", arch=arch)
start = time.perf_counter()
jit.compile(source, arch=arch)["axpy"]
print(time.perf_counter() - start)
"""


@cuda.jit
def axpy(y: np.ndarray, x: np.ndarray, a: float, n: int) -> None:
    i = cuda.grid(1)
    if i < n:
        y[i] += a * x[i]


@cuda.jit
def block_sums(y: np.ndarray, x: np.ndarray, a: float, n: int) -> None:
    sums = cuda.shared.array(128, float32)
    t = cuda.threadIdx.x
    sums[t] = a * x[cuda.blockIdx.x * 128 + t]
    for span in (64, 32, 16, 8, 4, 2, 1):
        cuda.syncthreads()
        if t < span:
            sums[t] += sums[t + span]
    if t == 0:
        y[cuda.blockIdx.x] = sums[0]


def first_calls() -> Iterator[list[str]]:
    has_nvrtc = any(library.name == "NVRTC" and library.version for library in nybble.cuda.libraries())
    for arch in ["cpu", "sm_90a"] if has_nvrtc else ["cpu"]:
        for label, source in (("plain", SOURCE), ("cooperative groups", "#include <cooperative_groups.h>" + SOURCE)):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-c", FIRST_CALL, source, arch]
                environment = os.environ | {"NYBBLE_CACHE_DIR": cache}
                seconds = [float(subprocess.check_output(command, env=environment)) for _ in range(2)]
            yield [arch, label, *(f"{1e3 * each:.1f}" for each in seconds)]


def launches(module: jit.Module) -> Iterator[list[str]]:
    x = torch.ones(1)
    arrays = {"PyTorch": x, "NumPy": x.numpy()} | ({"PyTorch, GPU": x.cuda()} if torch.cuda.is_available() else {})
    kernel = module["axpy"]
    seconds = race({name: lambda a=array: kernel.launch(1, 1, a, a, 0.0, 1) for name, array in arrays.items()})
    return ([name, f"{1e6 * each:.2f}"] for name, each in seconds.items())


def whole_kernel(module: jit.Module, name: str, blocks: int) -> list[str]:
    x = np.random.default_rng(0).standard_normal(128 * blocks, np.float32)
    ours, theirs = np.zeros_like(x), np.zeros_like(x)
    start = time.perf_counter()
    globals()[name][blocks, 128](theirs, x, 2.0, x.size)
    simulated = time.perf_counter() - start
    module[name].launch(blocks, 128, ours, x, 2.0, x.size)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    seconds = race({"ours": lambda: module[name].launch(blocks, 128, ours, x, 2.0, x.size)})["ours"]
    return [name, str(x.size), f"{1e6 * seconds:.1f}", f"{1e6 * simulated:.0f}", f"{simulated / seconds:.0f}x"]


def main() -> None:
    module = jit.compile(SOURCE, arch="cpu")
    report("Compile and look up a kernel", ["Target", "Source", "First, ms", "From disk, ms"], first_calls())
    report("Launch one thread, with four arguments", ["Arrays", "Microseconds"], launches(module))
    rows = (whole_kernel(module, name, blocks) for name in ("axpy", "block_sums") for blocks in (1, 16))
    report("Without a GPU", ["Kernel", "Threads", "nybble, us", "Simulator, us", "Ratio"], rows)


if __name__ == "__main__":
    main()
