"""Compiling users' kernels: errors, includes, linking, the disk cache and debug information."""

import concurrent.futures
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gpus import one_gpu, real_library

import nybble
from nybble import jit

pytestmark = pytest.mark.cpu_only
needs_nvrtc = pytest.mark.skipif(not real_library("libnvrtc"), reason="needs NVRTC")
every_compiler = pytest.mark.parametrize("arch", ["cpu", pytest.param("sm_90a", marks=needs_nvrtc)])
EXAMPLES = Path(__file__).parents[2] / "examples"

STORE = "__global__ void store(int* answer) { *answer = VALUE; }\n"
INCLUDING = '#include "outer.h"\n' + STORE
AWKWARD = 'it\'s "a" $(name) `of`; λ 名'


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def answer(module):
    """What `store` stores: by running it on the CPU, and else by reading its PTX."""
    if module.arch != "cpu":
        return int(re.search(r"mov\.\w32\s+%r\d+, (\d+);", module.ptx)[1])
    out = np.zeros(1, np.int32)
    module["store"].launch(1, 1, out)
    return out[0]


@every_compiler
def test_an_error_shows_the_users_line(arch):
    with pytest.raises(jit.CompileError, match=r"(?s)kernel\.cu[:(]3\b.*\*x = mistake \+ 1"):
        jit.compile("\n__global__ void broken(int* x) {\n  *x = mistake + 1;\n}", arch=arch)


@every_compiler
def test_templates_and_namespaces_are_found_by_name(arch):
    source = "namespace mine { template <class T, int kN> __global__ void store(T* x) { *x = kN; } }"
    module = jit.compile(source, arch=arch)

    kernel = module["mine::store<int, 17>"]

    if arch == "cpu":
        kernel.launch(1, 1, out := np.zeros(1, np.int32))
        assert out[0] == 17
    else:
        assert ", 17;" in kernel.ptx
        assert kernel.cubin.startswith(b"\x7fELF")
    with pytest.raises(jit.CompileError, match="'absent' is not a kernel"):
        module["absent"]
    for name in ("", "a); int x(", "a<1>, b<2>", "a\n#error", 'a<"">'):
        with pytest.raises(nybble.ArgumentError, match="a kernel's name is"):
            module[name]


@every_compiler
def test_the_cache_sees_every_include_and_define(arch, cache, tmp_path, monkeypatch):
    first, second = tmp_path / AWKWARD, tmp_path / "second"
    first.mkdir(), second.mkdir()
    monkeypatch.setenv("NYBBLE_JIT_INCLUDE_PATH", str(second))
    source = first / f"{AWKWARD}.cu"
    source.write_text(INCLUDING)
    (second / "outer.h").write_text("#include <inner.h>\n")

    def build(offset):
        return answer(jit.compile(source, defines={"OFFSET": offset}, arch=arch, lineinfo=True))

    for folder, value, offset in ((second, 10, 1), (second, 20, 1), (first, 30, 1), (first, 30, 2)):
        (folder / "inner.h").write_text(f"#define VALUE ({value} + OFFSET)\n")
        assert build(offset) == value + offset
    entries = {entry: entry.stat().st_ino for entry in cache.iterdir()}
    assert build(2) == 32
    assert {entry: entry.stat().st_ino for entry in cache.iterdir()} == entries
    assert len(entries) == 4


def test_an_include_that_a_macro_names_is_never_cached(cache, tmp_path):
    (tmp_path / "value.h").write_text("#define VALUE 3\n")

    module = jit.compile("#include NAME\n" + STORE, defines={"NAME": "<value.h>"}, include_dirs=[tmp_path], arch="cpu")

    assert answer(module) == 3
    assert not cache.exists()


def test_the_cache_survives_races_damage_and_strangers(cache):
    def build(value=1):
        return answer(jit.compile(STORE, defines={"VALUE": value}, arch="cpu"))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(build, [1] * 4)) == [1] * 4
    [entry] = cache.iterdir()
    assert (cache.stat().st_mode | entry.stat().st_mode) & 0o077 == 0
    build(2)
    [other] = set(cache.iterdir()) - {entry}

    for content, mode in ((b"", 0o600), (other.read_bytes(), 0o600), (entry.read_bytes(), 0o666)):
        entry.write_bytes(content)
        entry.chmod(mode)
        damaged = entry.stat().st_ino
        assert build() == 1
        assert entry.stat().st_ino != damaged


def test_each_instruction_set_and_compiler_has_its_own_entry(cache, tmp_path, monkeypatch):
    def entries_after_a_build():
        assert answer(jit.compile(STORE, defines={"VALUE": 1}, arch="cpu")) == 1
        return len(list(cache.iterdir()))

    compiler = tmp_path / "my compiler"
    monkeypatch.setenv("CXX", str(compiler))
    for count, comment in ((1, ""), (2, "# upgraded")):
        compiler.write_text(f'#!/bin/sh\nexec c++ "$@"\n{comment}\n')
        compiler.chmod(0o700)
        assert entries_after_a_build() == count

    before = nybble.cpu.target()
    try:
        nybble.cpu.set_target(nybble.cpu.targets()[-1])
        assert entries_after_a_build() == 2 + (nybble.cpu.target() != before)
    finally:
        nybble.cpu.set_target(before)


def test_inline_ptx_is_refused_on_the_cpu():
    with pytest.raises(jit.CompileError, match="Inline PTX cannot run on the CPU"):
        jit.compile('__global__ void f(int* x) { asm("mov.u32 %0, %%laneid;" : "=r"(*x)); }', arch="cpu")


@needs_nvrtc
def test_the_cache_drops_what_was_used_longest_ago(cache, monkeypatch):
    def build(value):
        jit.compile(STORE, defines={"VALUE": value}, arch="sm_80")
        return next(entry for entry in cache.iterdir() if f"VALUE={value}".encode() in entry.read_bytes())

    used, stale = build(1), build(2)
    (stranger := cache / "notes").write_text("not an entry")
    for age, path in enumerate((stranger, used, stale)):
        os.utime(path, (age, age))
    monkeypatch.setenv("NYBBLE_CACHE_BYTES", str(used.stat().st_size * 5 // 2))

    build(1)
    newest = build(3)

    assert set(cache.iterdir()) == {stranger, used, newest}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defines": {"A=1 -o": 1}}, "defines has"),
        ({"defines": {"A": "1\n#error"}}, "defines has"),
        ({"arch": "sm_90 -G"}, "arch is"),
        ({"include_dirs": "."}, "include_dirs is '.', expected a list"),
        ({"include_dirs": ["absent"]}, "expected a folder"),
        ({"link": ["absent.ptx"]}, "link is 'absent.ptx', expected a file"),
        ({"link": [".version 8.0\n"]}, "the CPU can link only CUDA C"),
        ({"sanitize": ["thread"]}, "sanitize has 'thread'"),
        ({"sanitize": ["address"]}, "LD_PRELOAD"),
        ({"debug": 1}, "debug is"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(nybble.NybbleError, match=message):
        jit.compile("", **{"arch": "cpu"} | options)


def test_a_missing_compiler_says_what_to_do(monkeypatch):
    monkeypatch.setenv("CXX", "absent++")

    with pytest.raises(nybble.DeviceError, match=r"'absent\+\+'.*set CXX"):
        jit.compile("", arch="cpu")


CALLER = """
extern "C" __device__ int combine(int* slots);
extern "C" __global__ void total(int* slots, int* out) { out[blockIdx.x] = combine(slots); }
"""
CALLEE = """
#include <cooperative_groups.h>
extern "C" __device__ int combine(int* slots) {
  slots[blockIdx.x] = blockIdx.x + 1;
  cooperative_groups::this_grid().sync();
  int sum = 0;
  for (int i = 0; i < gridDim.x; ++i) sum += slots[i];
  return sum;
}
"""


def total(module, **options):
    def launch(slots, out):
        module["total"].launch(4, 1, slots, out, **options)
        return out

    return launch


@one_gpu
def test_linked_source_can_sync_the_grid(gpu):
    module = jit.compile(CALLER, link=[CALLEE], arch="cpu")
    slots, out = torch.zeros(2, 4, dtype=torch.int32)

    assert total(module, cooperative=True)(slots.clone(), out.clone()).tolist() == [10] * 4
    assert gpu.run(total(module, cooperative=True), slots, out).tolist() == [10] * 4
    with pytest.raises(nybble.ArgumentError, match="expected cooperative=True"):
        gpu.run(total(module), slots, out)


@one_gpu
def test_ptx_cubins_and_lto_ir_link(gpu):
    arch = f"sm_{gpu.capability}"
    callee = jit.compile(CALLEE, arch=arch, relocatable=True)

    for form in ("ptx", "cubin", "lto_ir"):
        module = jit.compile(CALLER, link=[getattr(callee, form)], arch=arch)
        assert module.cubin.startswith(b"\x7fELF")
        if form != "cubin":
            with pytest.raises(nybble.ArgumentError, match="expected cooperative=True"):
                gpu.run(total(module), *torch.zeros(2, 4, dtype=torch.int32))
    assert "call" not in module.ptx
    with pytest.raises(jit.CompileError, match=r"combine|cannot link"):
        jit.compile(CALLER, link=["__device__ void other() {}"], arch=arch)


@one_gpu
def test_a_relocatable_module_is_linked_before_it_runs(gpu):
    module = jit.compile("__global__ void f(int* x) { *x = 7; }", arch=f"sm_{gpu.capability}", relocatable=True)

    assert module.cubin[16] == 1  # ET_REL
    assert gpu.run(lambda x: module["f"].launch(1, 1, x) or x, torch.zeros(1, dtype=torch.int32)) == 7


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_100a", "sm_120a", "compute_90"])
def test_any_architecture_compiles_without_its_gpu(arch):
    module = jit.compile(
        "__global__ void f(nybble::View<float> x, nybble::QuantizedView q) { x[0] = q.load(0, 0); }", arch=arch
    )

    assert f".target sm_{arch.partition('_')[2]}" in module.ptx
    assert module.cubin.startswith(b"\x7fELF") == arch.startswith("sm_")


DEBUGGED = """__global__ void store(int* answer, int chosen_value) {
  __syncthreads();
  answer[threadIdx.x] = chosen_value;
}
"""


@needs_nvrtc
def test_a_gpus_debug_information_names_arguments_and_lines(tmp_path):
    (source := tmp_path / "mine.cu").write_text(DEBUGGED)

    plain, lines, debug = (jit.compile(source, arch="sm_90a", **o) for o in ({}, {"lineinfo": True}, {"debug": True}))

    assert b"chosen_value\0" in debug.cubin
    assert b"chosen_value\0" not in plain.cubin
    number = re.search(rf'\.file\s+(\d+) "{re.escape(str(source))}"', lines.ptx)[1]
    assert re.search(rf"\.loc\s+{number} 3 ", lines.ptx)


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
def test_the_cpus_debug_information_names_arguments():
    def libraries():
        return set(re.findall(r"/\S+/kernel\.so$", Path("/proc/self/maps").read_text(), re.MULTILINE))

    before = libraries()
    module = jit.compile(DEBUGGED, arch="cpu", debug=True)
    [library] = libraries() - before

    information = subprocess.run(["readelf", "-wi", library], capture_output=True, text=True, check=True).stdout

    assert re.search(r"DW_TAG_formal_parameter\)\n.*DW_AT_name.*chosen_value", information)
    assert Path(library).with_name("kernel.cu").read_text().startswith(DEBUGGED)
    del module
    assert not Path(library).parent.exists()


def script(options, size):
    return (
        "import numpy; from nybble import jit\n"
        f"jit.compile({DEBUGGED!r}, arch='cpu', {options})['store'].launch(1, 8, numpy.zeros({size}, 'int32'), 42)"
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_stops_in_one_thread_of_a_kernel():
    commands = ["set breakpoint pending on", "break kernel.cu:3 if threadIdx.x == 5", "run", "print threadIdx"]
    words = [word for command in commands for word in ("-ex", command)]
    program = [sys.executable, "-c", script("debug=True", 8)]

    shown = subprocess.run(["gdb", "-batch", *words, "--args", *program], capture_output=True, text=True).stdout

    assert "chosen_value=42" in shown
    assert "answer[threadIdx.x] = chosen_value;" in shown
    assert "x = 5" in shown


@pytest.mark.slow
def test_the_address_sanitizer_finds_a_write_past_an_array():
    runtime = subprocess.run(["c++", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}

    fits, overflows = (
        subprocess.run(
            [sys.executable, "-c", script("sanitize=['address']", size)], env=environment, capture_output=True
        )
        for size in (8, 7)
    )

    assert fits.returncode == 0
    assert re.search(rb"(?s)heap-buffer-overflow.*kernel\.cu:3", overflows.stderr)


@pytest.mark.parametrize("name", ["scale_rule", "cooperative_kernel"])
def test_the_examples_run(name):
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")


@needs_nvrtc
def test_numba_cuda_links_the_codecs():
    pytest.importorskip("numba_cuda")

    runpy.run_path(str(EXAMPLES / "numba_codecs.py"), run_name="__main__")
