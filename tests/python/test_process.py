"""nybble as a guest in someone's process."""

import concurrent.futures
import json
import multiprocessing
import subprocess
import sys

import pytest
import torch
from support import assert_same, assert_same_quantized

import nybble

pytestmark = pytest.mark.cpu_only


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True, timeout=120).stdout


def product(x):
    return nybble.linear(nybble.quantize(x, "mxfp4"), nybble.quantize(x, "nvfp4"))


def test_flush_to_zero_changes_no_bit_and_stays_set():
    x = torch.randn(600, 600) * 1e-38
    expected = [nybble.quantize(x, name) for name in nybble.SCHEMES]
    values = [q.dequantize() for q in expected]

    torch.set_flush_denormal(True)
    try:
        actual = [nybble.quantize(x, name) for name in nybble.SCHEMES]
        restored = [q.dequantize() for q in actual]
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)

    for i, q in enumerate(actual):
        assert_same_quantized(q, expected[i])
        assert_same(restored[i], values[i])


def test_python_threads_can_call_at_once():
    inputs = [torch.randn(300, 700) for _ in range(8)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(product, inputs))

    assert all(torch.equal(result, product(x)) for result, x in zip(results, inputs, strict=True))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_does_not_hang():
    x = torch.randn(600, 600).numpy()
    expected = product(x)

    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same(pool.apply_async(product, (x,)).get(timeout=60), expected)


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
    assert "MXFP4BlockScaling" in python("-m", "nybble", "info")
