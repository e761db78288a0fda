"""What nybble declares by hand, against the headers of NVIDIA and DLPack. None of it needs a GPU."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import nanobind
import pytest
import torch
from gpus import real_library

from nybble import jit

ROOT = Path(__file__).parents[2]
HEADERS = ("cudaTypedefs.h", "cublasLt.h", "nvrtc.h", "nvJitLink.h", "crt/host_defines.h")
TOOLKITS = [Path(real_library("libnvrtc") or "/none/none").parents[1] / "include", Path("/usr/local/cuda/include")]
TOOLKIT = next((folder for folder in TOOLKITS if all((folder / name).exists() for name in HEADERS)), None)

pytestmark = [pytest.mark.cpu_only, pytest.mark.thorough]
needs_toolkit = pytest.mark.skipif(TOOLKIT is None, reason="needs the CUDA toolkit's headers")

# Two types are passed alike if their sizes are equal, and those of what they point to. A handle is any pointer.
ALIKE = """
#include <cstddef>
#include <type_traits>

template <class T> constexpr bool kOpaque = !requires { sizeof(T); };
template <class A, class B> constexpr bool kAlike =
    sizeof(A) == sizeof(B) && std::is_floating_point_v<A> == std::is_floating_point_v<B>;
template <class A, class B> requires(!kOpaque<A> && !kOpaque<B>) constexpr bool kAlike<A*, B*> =
    kAlike<std::remove_cv_t<A>, std::remove_cv_t<B>>;
template <class A, class... As, class B, class... Bs> constexpr bool kAlike<A (*)(As...), B (*)(Bs...)> =
    kAlike<A, B> && (kAlike<As, Bs> && ...);

#define SAME_CALL(ours, Theirs) static_assert(kAlike<decltype(ours), Theirs>);
#define SAME_FIELD(Ours, ours, Theirs, theirs) \\
  static_assert(sizeof(Ours) == sizeof(Theirs) && offsetof(Ours, ours) == offsetof(Theirs, theirs));
"""


def assert_compiles(*lines):
    folders = ROOT / "include", ROOT / "src", TOOLKIT, nanobind.include_dir(), sysconfig.get_path("include")
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", '-DNYBBLE_VERSION=""', "-x", "c++", "-"]
    source = "\n".join([ALIKE, *lines])
    result = subprocess.run([*command, *(f"-I{f}" for f in folders)], input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def found_in(pattern, *paths):
    names = re.findall(pattern, "".join((ROOT / path).read_text() for path in paths))
    assert names
    return names


def constants_of(*paths):
    names = found_in(r"\n  (CU[A-Z]*_\w+) = ", *paths)
    return [f"static_assert(int{{nybble::cuda::{name}}} == static_cast<int>(::{name}));" for name in names]


def fields_of(ours, theirs, **fields):
    return [f"SAME_FIELD(nybble::{ours}, {own}, {theirs}, {other})" for own, other in fields.items()]


@needs_toolkit
def test_the_driver_has_the_signatures_of_the_version_that_is_asked_for():
    [oldest] = found_in(r"kOldestDriver = (\d+)", "src/cuda/driver.h")

    def same_call(name):
        versions = map(int, found_in(rf"\*PFN_{name}_v(\d+)\)", TOOLKIT / "cudaTypedefs.h"))
        version = max(version for version in versions if version <= int(oldest))
        return f"SAME_CALL(nybble::cuda::Driver::{name}, PFN_{name}_v{version})"

    assert_compiles(
        "#include <cudaTypedefs.h>",
        '#include "cuda/driver.h"',
        *map(same_call, found_in(r"X\((cu\w+)", "src/cuda/driver.h")),
        *constants_of("src/cuda/driver.h"),
        *fields_of("cuda::MemoryLocation", "CUmemLocation", type="type", device="id"),
        *fields_of(
            "cuda::MemoryProperties", "CUmemAllocationProp", handle_types="requestedHandleTypes", location="location"
        ),
        *fields_of("cuda::MemoryAccess", "CUmemAccessDesc", location="location", flags="flags"),
        *fields_of("cuda::MulticastProperties", "CUmulticastObjectProp", bytes="size", handle_types="handleTypes"),
        *fields_of("cuda::LaunchAttribute", "CUlaunchAttribute", id="id", value="value"),
        *fields_of("cuda::LaunchConfig", "CUlaunchConfig", block="blockDimX", shared_bytes="sharedMemBytes"),
        *fields_of("cuda::LaunchConfig", "CUlaunchConfig", stream="hStream", attribute_count="numAttrs"),
    )


@needs_toolkit
def test_cublaslt_nvrtc_and_nvjitlink():
    paths = "src/cuda/cublaslt.cpp", "src/jit/nvrtc.cpp", "src/jit/nvjitlink.cpp"
    calls = {f"cuda::Library::{name}": name for name in found_in(r"X\([^,]+, (cublasLt\w+)", paths[0])}
    calls |= {f"jit::Nvrtc::{name}": name for name in found_in(r"\(\*(nvrtc\w+)\)", paths[1])}
    calls |= {f"jit::Linker::{own}": name for own, name in found_in(r'bind\((\w+), "(\w+)"', paths[2])}
    calls |= {"jit::Linker::Output::size": "nvJitLinkGetLinkedCubinSize"}
    calls |= {"jit::Linker::Output::bytes": "nvJitLinkGetErrorLog"}

    assert_compiles(
        *(f"#include <{name}>" for name in ("cublasLt.h", "nvrtc.h", "nvJitLink.h")),
        *(f'#include "{ROOT / path}"' for path in paths),
        *(f"SAME_CALL(nybble::{own}, decltype(&::{name}))" for own, name in calls.items()),
        *constants_of(paths[0], "src/cuda/cublaslt.h"),
        *fields_of("cuda::Heuristic", "cublasLtMatmulHeuristicResult_t", workspace_bytes="workspaceSize"),
        *fields_of("cuda::Heuristic", "cublasLtMatmulHeuristicResult_t", status="state"),
        "static_assert(sizeof(nybble::cuda::LtAlgorithm) == sizeof(cublasLtMatmulAlgo_t));",
        "static_assert(nybble::jit::kAnyInput == NVJITLINK_INPUT_ANY);",
    )


def test_dlpacks_exchange_table():
    calls = {
        "managed_to_object": "managed_tensor_to_py_object_no_sync",
        "view_from_object": "dltensor_from_py_object_no_sync",
        "current_stream": "current_work_stream",
    }

    assert_compiles(
        f'#include "{ROOT}/python/bindings/arrays.cpp"',
        f'#include "{Path(torch.__file__).parent}/include/ATen/dlpack.h"',
        *fields_of("python::ExchangeTable", "DLPackExchangeAPI", older="header.prev_api", **calls),
        *fields_of("python::ManagedTensor", "DLManagedTensorVersioned", deleter="deleter", tensor="dl_tensor"),
        *(
            f"SAME_CALL(nybble::python::ExchangeTable::{own}, decltype(DLPackExchangeAPI::{name}))"
            for own, name in calls.items()
        ),
    )


# Each of our conversions, and the same by NVIDIA's headers.
CONVERSIONS = {
    "round_pair<kBFloat16>": "__nv_bfloat162_raw(__float22bfloat162_rn({low, high})).x",
    "round_pair<kFloat16>": "__half2_raw(__float22half2_rn({low, high})).x",
    "saturate_pair<Format::kE4M3>": "__nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3)",
    "saturate_pair<Format::kE5M2>": "__nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E5M2)",
    "saturate_pair<Format::kE2M1>": "__nv_cvt_float2_to_fp4x2({low, high}, __NV_E2M1, cudaRoundNearest)",
}


@needs_toolkit
def test_conversions_take_the_instructions_and_operand_order_of_nvidias_headers():
    def instructions(prelude, expressions):
        body = "".join(f"out[{i}] = {expression};" for i, expression in enumerate(expressions))
        source = f"{prelude}\n__global__ void f(float low, float high, unsigned* out) {{ {body} }}"
        ptx = jit.compile(source, arch="sm_100a").ptx
        parameters = dict(re.findall(r"ld\.param\S+\s+(%\w+), \[\w+_param_(\d)\]", ptx))
        found = re.findall(r"(cvt\S+x2\.f32)\s+\S+, (%\w+), (%\w+)", ptx)
        return sorted((name, parameters[a], parameters[b]) for name, a, b in found)

    ours = '#include "cuda/kernels/device.h"\nusing namespace nybble::cuda;\nusing nybble::Format;'
    expected = instructions("#include <cuda_bf16.h>\n#include <cuda_fp4.h>", CONVERSIONS.values())

    assert len(expected) == len(CONVERSIONS)
    assert instructions(ours, [f"{name}(low, high)" for name in CONVERSIONS]) == expected
