import os

import hypothesis
import pytest
import support
import torch
from gpus import GPUS, Gpu, backward_on_its_own_thread

import nybble

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # or else Gloo listens on the address of the host's name
hypothesis.settings.register_profile(
    "nybble", derandomize=True, deadline=None, database=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("nybble")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu, cuda, or a chip such as sm_90, emulated if there is no GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: chooses its own GPU, real or emulated. Added by conftest.py")


def pytest_itemcollected(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if "cuda" in item.path.stem or any(isinstance(parameter, Gpu) for parameter in parameters):
        item.add_marker("gpu")


def chosen_gpu(config):
    name = config.getoption("device")
    found = [gpu for gpu in GPUS if name == f"sm_{gpu.capability}" or (name == "cuda" and not gpu.is_emulated)]
    if name != "cpu" and not found:
        raise pytest.UsageError(f"--device is {name}, but the GPUs are: {', '.join(map(str, GPUS)) or 'none'}")
    return found[0] if found else None


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        gpu = chosen_gpu(metafunc.config)
        metafunc.parametrize("target", [str(gpu)] if gpu else nybble.cpu.targets(), indirect=True)


def pytest_collection_modifyitems(config, items):
    if chosen_gpu(config):  # tests that take a GPU choose their own, and have run without the option
        items[:] = [item for item in items if not any(map(item.get_closest_marker, ("cpu_only", "gpu")))]


@pytest.fixture(autouse=True)
def _on_the_chosen_device(request, monkeypatch):
    torch.manual_seed(0)
    gpu = request.getfixturevalue("gpu") if "gpu" in request.fixturenames else chosen_gpu(request.config)
    monkeypatch.setattr(support, "NARROW_SUMS", gpu is not None and not gpu.is_emulated)
    if gpu is not None and gpu.is_emulated:
        monkeypatch.setattr(torch.autograd, "_engine_run_backward", backward_on_its_own_thread)
    if "gpu" in request.fixturenames or gpu is None:
        with support.default_device("cpu"):
            yield
    else:
        with gpu.active(), support.default_device(gpu.device):
            yield


@pytest.fixture
def target(request):
    """Runs a test on each instruction set that this machine has, or else on the GPU that `--device` chose."""
    before = nybble.cpu.target()
    if request.param in nybble.cpu.targets():
        nybble.cpu.set_target(request.param)
    yield request.param
    nybble.cpu.set_target(before)
