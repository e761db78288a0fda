"""nybble as a guest in someone's process."""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys

import pytest
import torch
from support import assert_same
from typer.testing import CliRunner
from workload import Workload

import nybble
from nybble.cli import app

pytestmark = pytest.mark.cpu_only


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, timeout=120).stdout


def product(x):
    return nybble.linear(nybble.quantize(x, "mxfp4"), nybble.quantize(x, "nvfp4"))


@pytest.fixture(scope="module")
def workloads():
    """Ordinary values and subnormal ones, and what each gives."""
    return [(workload, workload.results()) for workload in (Workload(1.0), Workload(1e-39))]


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if actual[name] != expected[name]] == []


def test_flush_to_zero_changes_no_bit_and_stays_set(workloads):
    workload, expected = workloads[1]

    torch.set_flush_denormal(True)
    try:
        actual = workload.results()
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)

    assert_same_results(actual, expected)


def test_python_threads_can_call_at_once(workloads):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(Workload.results, [workload for workload, _ in workloads * 2]))

    for actual, (_, expected) in zip(results, workloads * 2, strict=True):
        assert_same_results(actual, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_data_loader_worker_gives_the_same_bits(workloads):
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}

    [actual] = torch.utils.data.DataLoader([workloads[0][0]], collate_fn=Workload.results, **options)

    assert_same_results(actual, workloads[0][1])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_that_was_forked_amid_work_does_not_hang():
    x = torch.randn(600, 600).numpy()
    expected = product(x)

    with concurrent.futures.ThreadPoolExecutor(1) as busy:
        busy.map(product, [x] * 10)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert_same(pool.apply_async(product, (x,)).get(timeout=120), expected)


def test_a_process_can_exit_while_a_daemon_thread_computes():
    program = """
import threading, numpy, nybble
x, started = numpy.ones((100, 100), "f"), threading.Event()
def work():
    while nybble.linear(x, x) is not None:
        started.set()
threading.Thread(target=work, daemon=True).start()
print(started.wait())
"""
    assert python("-c", program) == "True\n"


def test_the_core_needs_no_pytorch():
    code = "import sys, numpy, nybble; nybble.quantize(numpy.ones(4, 'f'), 'fp8'); print('torch' in sys.modules)"

    assert python("-c", code) == "False\n"


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("imports", ["nybble, torch", "torch, nybble"])
def test_one_openmp_runtime_is_shared_with_pytorch(imports):
    maps = python("-c", f"import {imports}; print(open('/proc/self/maps').read())")

    assert len({line.split()[-1] for line in maps.splitlines() if "omp" in line.rpartition("/")[2][:8]}) == 1


def test_info_shows_the_target_that_the_environment_chose(monkeypatch):
    monkeypatch.setenv("NYBBLE_CPU_TARGET", nybble.cpu.targets()[-1].upper())

    assert json.loads(python("-m", "nybble", "info", "--json"))["cpu_target"] == nybble.cpu.targets()[-1]
    assert CliRunner().invoke(app, "--version").output == f"nybble {nybble.__version__}\n"
    assert "MXFP4BlockScaling" in python("-m", "nybble", "info")
