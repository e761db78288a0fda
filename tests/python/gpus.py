"""The GPUs that tests run on: real ones or, on a machine with none, those of ../emulator."""

import concurrent.futures
import contextlib
import ctypes
import dataclasses
import glob
import os
from pathlib import Path

import pytest
import torch

import nybble
from nybble import _core

BUILD = Path(os.environ.get("NYBBLE_BUILD_DIR", Path(__file__).parents[2] / "build" / "make")).absolute()
EMULATOR = BUILD / "tests" / "emulator" / "libnybble_emulator.so"
EMULATED_CHIPS = (80, 89, 90, 100, 120)
STREAM = 0x5757
DEVICE_TAG = 0x7FDE << 48  # see ../emulator/addresses.h


def real_library(stem):
    folders = [*nybble.cuda.wheel_folders(), "/usr/local/cuda/lib64"]
    return next((path for folder in folders for path in sorted(glob.glob(f"{folder}/{stem}.so.1[23]"))), None)


def emulator_environment():
    """Empty if the emulator cannot run here."""
    nvrtc, cublaslt = real_library("libnvrtc"), real_library("libcublasLt")
    if not (EMULATOR.exists() and nvrtc and cublaslt):
        return {}
    return {"NYBBLE_CUDA_LIBRARY": str(EMULATOR), "EMULATED_NVRTC": nvrtc, "EMULATED_CUBLASLT": cublaslt}


def counter(name):
    """One of the emulator's counters, whose `value` can be read and set."""
    function = ctypes.CDLL(str(EMULATOR)).emulator_counter
    function.restype = ctypes.POINTER(ctypes.c_longlong)
    return function(name.encode()).contents


_autograd_thread = concurrent.futures.ThreadPoolExecutor(1)


def backward_on_its_own_thread(*arguments, **options):
    """As for a GPU's tensors. That thread numbers its nodes apart, and does not see the caller's context variables."""
    run = torch.autograd.graph._engine_run_backward
    if torch._C._current_graph_task_id() != -1 or torch._C._len_torch_dispatch_stack():  # nested, or being traced
        return run(*arguments, **options)
    return _autograd_thread.submit(run, *arguments, **options).result()


@contextlib.contextmanager
def counter_at(name, value):
    counter(name).value = value
    try:
        yield
    finally:
        counter(name).value = 0


def moved(value, device):
    if isinstance(value, nybble.QuantizedTensor | nybble.DelayedScale):
        return dataclasses.replace(
            value, **{f.name: moved(getattr(value, f.name), device) for f in dataclasses.fields(value)}
        )
    if isinstance(value, tuple | list):
        return type(value)(moved(item, device) for item in value)
    if isinstance(value, torch.Tensor) and value.device != torch.device(device):
        storage = torch.empty(0, dtype=value.dtype, device="cpu" if value.is_cpu else value.device).set_(
            value.untyped_storage()
        )
        return storage.to(device).as_strided(value.shape, value.stride(), value.storage_offset())
    return value.to(device) if isinstance(value, torch.nn.Module) else value


@dataclasses.dataclass
class Gpu:
    index: int
    capability: int
    is_emulated: bool

    def __str__(self):
        return f"{'emulated' if self.is_emulated else 'cuda'}{self.index}-sm_{self.capability}"

    @property
    def device(self):
        return "cpu" if self.is_emulated else f"cuda:{self.index}"

    @contextlib.contextmanager
    def active(self):
        """Inside, tensors on `self.device` are on this GPU."""
        if not self.is_emulated:
            yield
            return
        counter("stream").value = STREAM
        _core.emulate_gpu(self.index, STREAM, DEVICE_TAG)
        try:
            yield
        finally:
            _core.emulate_gpu(None)

    def run(self, function, *arguments, **options):
        """Calls `function` on this GPU, with arguments from the CPU, strides included, and brings back its result."""
        with self.active():
            return moved(function(*moved(arguments, self.device), **options), "cpu")


def find_gpus():
    if torch.cuda.is_available():
        chips = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        return [Gpu(i, 10 * major + minor, False) for i, (major, minor) in enumerate(chips)]
    environment = emulator_environment()
    if environment:
        os.environ.update(environment)
        os.environ.setdefault("NYBBLE_CACHE_DIR", str(EMULATOR.parent / "kernels" / "cache"))
    return [Gpu(i, chip, True) for i, chip in enumerate(EMULATED_CHIPS)] if environment else []


GPUS = find_gpus()
ONE_GPU = [gpu for gpu in GPUS if gpu.capability == 90][:1] or GPUS[:1]
every_gpu = pytest.mark.parametrize("gpu", GPUS, ids=str)
one_gpu = pytest.mark.parametrize("gpu", ONE_GPU, ids=str)
emulated_gpus = pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if gpu.is_emulated], ids=str)
real_gpus = pytest.mark.parametrize("gpu", [gpu for gpu in GPUS if not gpu.is_emulated], ids=str)
