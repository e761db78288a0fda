"""The loader, the disk cache, and AMD's compiler."""

import concurrent.futures
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gpus import EMULATOR, GPUS, emulator_environment, one_gpu, real_library

import nybble

pytestmark = pytest.mark.cpu_only
ROOT = Path(__file__).parents[2]
needs_emulator = pytest.mark.skipif(not emulator_environment(), reason="needs the emulator")

# The C++ program that stands in for a user's: it prints an amax, and how many kernels it compiled.
CLIENT = EMULATOR.with_name("nybble_emulator_client")


def client(cache, device=2, **settings):
    environment = os.environ | emulator_environment() | {"NYBBLE_CACHE_DIR": str(cache)} | settings
    return subprocess.run(
        [CLIENT, "amax", str(device)], env=environment, capture_output=True, text=True, timeout=300
    ).stdout


@needs_emulator
def test_the_disk_cache_survives_races_damage_and_strangers(tmp_path):
    cache = tmp_path / "a cache"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert {output.split(",")[0] for output in pool.map(client, [cache] * 8)} == {"amax 7"}
    [entry] = cache.iterdir()
    whole = entry.read_bytes()
    assert cache.stat().st_mode & 0o077 == 0
    assert client(cache) == "amax 7, compiled 0\n"

    client(tmp_path / "other", device=0)
    [for_another_chip] = (tmp_path / "other").iterdir()
    flipped = whole[:-30] + bytes([whole[-30] ^ 1]) + whole[-29:]
    for content in (b"", whole[:-5], flipped, for_another_chip.read_bytes(), whole.replace(b"nybble 0", b"nybble 9")):
        entry.write_bytes(content)
        assert client(cache) == "amax 7, compiled 1\n"
        assert entry.read_bytes() == whole

    assert client(entry / "not a folder") == "amax 7, compiled 1\n"


@needs_emulator
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"EMULATED_DRIVER_VERSION": "11080"}, "the driver is for CUDA 11.8: install an NVIDIA driver"),
        ({"NYBBLE_CUDA_LIBRARY": "absent.so"}, "cannot open libcuda.so.1: install an NVIDIA driver"),
        ({"device": 7}, "device is cuda:7, but there are 5 GPUs"),
    ],
)
def test_a_broken_installation_says_what_to_do(tmp_path, settings, message):
    assert message in client(tmp_path, **settings)


@needs_emulator
def test_a_cpp_program_trains_on_a_gpu():
    environment = os.environ | emulator_environment()

    subprocess.run([CLIENT, "train", "2"], env=environment, check=True, timeout=300)


@pytest.mark.skipif(not real_library("libnvrtc"), reason="needs NVIDIA's libraries")
def test_the_real_libraries_are_found_without_pytorch():
    environment = {name: value for name, value in os.environ.items() if name != "NYBBLE_CUDA_LIBRARY"}
    code = "import nybble; print([bool(library.version) for library in nybble.cuda.libraries()])"

    output = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)

    assert output.stdout == f"[{torch.cuda.is_available()}, True, True]\n"


@pytest.mark.thorough
@one_gpu
@pytest.mark.skipif(not (GPUS and GPUS[0].is_emulated), reason="takes the kernels that the emulator has built")
@pytest.mark.parametrize("chip", ["gfx942", "gfx950"])
def test_kernels_compile_for_amd(gpu, chip, tmp_path):
    compiler = os.environ.get("HIP_COMPILER")
    if not compiler or not shutil.which(compiler):
        pytest.skip("set HIP_COMPILER to a clang++ that knows gfx950")
    gpu.run(nybble.amax, torch.ones(1))
    newest = max(EMULATOR.parent.glob("kernels/[0-9]*"), key=lambda folder: len(list(folder.glob("*.cu"))))
    by_kernel = {}
    for source in sorted(newest.glob("*.cu")):
        by_kernel.setdefault(source.read_text().splitlines()[1], []).append(source)
    flags = f"-x hip -std=c++20 -O2 --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc --offload-arch={chip}"

    for source in (source for sources in by_kernel.values() for source in sources[:8]):
        if "kManyEntries" not in source.read_text():  # more arguments than AMD's chips take
            command = [compiler, *flags.split(), "-ffp-contract=off", "-Iinclude", "-Isrc", "-c", source]
            subprocess.run([*command, "-o", tmp_path / "kernel.co"], cwd=ROOT, check=True)
            assert b"nybble_" in (tmp_path / "kernel.co").read_bytes()
