"""Whole kernels: arguments, the thread model and cooperative launches, on the CPU and on a GPU."""

import contextlib
import ctypes
import functools
import struct
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from gpus import DEVICE_TAG, ONE_GPU, STREAM, counter, counter_at, moved

import nybble
from nybble import jit

pytestmark = pytest.mark.cpu_only

SOURCE = r"""
#include <cooperative_groups.h>
namespace cg = cooperative_groups;
using namespace nybble;

struct Pair { int a; float b; };
enum class Mode : short { kOnly = -3 };
__device__ int remembered;

extern "C" __global__ void axpy(float* y, const bf16* x, float a, int n) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < n) y[i] += a * x[i];
}
__global__ void scalars(double* out, bool a, signed char b, unsigned long long c, bf16 d, E2M1 e, Mode f, Pair g,
                        const void* null) {
  const double values[] = {double(a), double(b), double(c), d, e, double(f), double(g.a), g.b, double(!null)};
  for (int i = 0; i < 9; ++i) out[i] = values[i];
}
__global__ void copy(View<float> to, View<const float> from) {
  for (i64 i = threadIdx.x; i < to.size(); i += blockDim.x) to[i] = from(i / from.columns(), i % from.columns());
}
__global__ void widen(float* out, const E4M3* codes) { out[threadIdx.x] = codes[threadIdx.x]; }
__global__ void first_of_four(float* out, const float4* in) { *out = in->x; }
__global__ void dequantize(View<float> out, QuantizedView q) {
  for (int column = threadIdx.x; column < q.columns(); column += blockDim.x)
    out(blockIdx.x, column) = q.load(blockIdx.x, column);
}
template <class Narrow>
__global__ void quantize(QuantizedView q, View<const float> x) {
  float values[32];
  x.load_block(blockIdx.x, 32 * threadIdx.x, values);
  q.store_block(blockIdx.x, 32 * threadIdx.x, values, mx_scale<Narrow>(block_amax(values)));
}
__global__ void remember(int* x) { remembered = *x; }
__global__ void recall(int* x) { *x = remembered; }

__global__ void places(View<int, 6> out) {
  out(blockIdx.z, blockIdx.y, blockIdx.x, threadIdx.z, threadIdx.y, threadIdx.x) =
      cg::this_grid().thread_rank();
}
__global__ void reverse(int* x) {
  extern __shared__ int dynamic[];
  __shared__ int fixed[96];
  x += blockIdx.x * blockDim.x;
  dynamic[threadIdx.x] = fixed[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = dynamic[blockDim.x - 1 - threadIdx.x] + fixed[blockDim.x - 1 - threadIdx.x];
}
__global__ void warps(View<i64> out) {
  const int t = threadIdx.x;
  const unsigned half = t % 32 < 16 ? 0xFFFF : 0xFFFF0000;
  out(0, t) = __shfl_sync(~0U, i64{t} << 33, 3, 8);
  out(1, t) = __shfl_up_sync(~0U, t, 2);
  out(2, t) = __shfl_down_sync(~0U, t, 2, 16);
  out(3, t) = half == 0xFFFF ? __shfl_xor_sync(half, t, 1) : __reduce_add_sync(half, t);
  out(4, t) = __ballot_sync(~0U, t % 3 == 0);
  out(5, t) = __syncthreads_count(t < 40);
  out(6, t) = cg::tiled_partition<4>(cg::this_thread_block()).shfl(t, 1);
}
__global__ void take_turns(int* turn, int* order) {
  const int warp = threadIdx.x / 32;
  if (threadIdx.x % 32 != 0) return;
  while (atomicAdd(turn, 0) != 3 - warp) {}
  order[3 - warp] = warp;
  __threadfence();
  atomicAdd(turn, 1);
}
__global__ void wait_for_last(volatile int* flag, int* seen) {
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 32) *flag = 7;
  while (*flag == 0) {}
  seen[blockIdx.x] = *flag;
}
__global__ void rotate(int* x, int steps) {
  __shared__ int kept;
  if (threadIdx.x == 0) kept = blockIdx.x;
  for (int step = 0; step < steps; ++step) {
    const int next = x[(blockIdx.x + 1) % gridDim.x];
    cg::this_grid().sync();
    if (threadIdx.x == 0) x[blockIdx.x] = next;
    cg::this_grid().sync();
  }
  if (threadIdx.x == 1) x[blockIdx.x] += 100 * kept;
}
"""
TEMPLATES = ["quantize<nybble::E2M1>", "quantize<nybble::E4M3>"]


@functools.cache
def compiled(arch):
    return jit.compile(SOURCE, arch=arch, kernels=TEMPLATES)


@pytest.fixture
def module():
    return compiled("cpu")


@pytest.fixture(params=[None, *ONE_GPU], ids=lambda gpu: str(gpu or "cpu"))
def run(request, module):
    """Launches on the CPU or a GPU, and brings back the first argument."""
    gpu = request.param

    def run(name, grid, block, *arguments, **options):
        with gpu.active() if gpu else contextlib.nullcontext():
            arguments = moved(arguments, gpu.device if gpu else "cpu")
            module[name].launch(grid, block, *arguments, **options)
            return moved(arguments[0], "cpu")

    return run


def test_pointers_and_scalars_arrive(run):
    x, y = torch.randn(300).bfloat16(), torch.randn(300)

    assert torch.equal(run("axpy", 3, 128, y.clone(), x, 2, 300), y + 2 * x.float())
    assert torch.equal(run("axpy", 0, 128, y.clone(), x[:0], 2.0, 300), y)

    pair = struct.pack("if", 7, 0.5)
    out = run(
        "scalars", 1, 1, torch.zeros(9).double(), True, np.int64(-128), 2**63, 1.01, np.float32(5), -3, pair, None
    )
    assert out.tolist() == [1, -128, 2**63, 1.0078125, 4, -3, 7, 0.5, 1]


def test_a_view_takes_any_strides_and_rank(run):
    x = torch.randn(2, 3, 10)
    for source in (x, x[0].T, x[:, :, ::2], x[0, 0], x[0, 0, 0], x[0, :1].expand(4, 10), x[:0]):
        assert torch.equal(run("copy", 1, 7, torch.empty(source.shape), source), source)


def test_numpy_arrays_and_narrow_types_arrive(module):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    out = np.empty_like(x)
    for source in (x[::-1], np.broadcast_to(x[0], (3, 4))):
        module["copy"].launch(1, 5, out, source)
        assert np.array_equal(out, source)

    narrow = x.astype(ml_dtypes.float8_e4m3fn)
    for codes in (narrow, narrow.view(np.uint8), torch.from_numpy(x).to(torch.float8_e4m3fn)):
        module["widen"].launch(1, 12, out, codes)
        assert np.array_equal(out, x)


@pytest.mark.parametrize("axis", ["row", "column"])
def test_a_quantized_view_loads_what_dequantize_gives(run, axis):
    x = torch.randn(2, 37, 151) * torch.logspace(-3, 3, 151)
    for scheme in nybble.SCHEMES:
        q = nybble.quantize(x, scheme, axis=axis)
        assert torch.equal(run("dequantize", 74, 32, torch.empty_like(x), q), q.dequantize()), scheme


@pytest.mark.parametrize(("name", "scheme"), list(zip(TEMPLATES, ["mxfp4", "mxfp8"], strict=True)))
def test_the_public_steps_make_the_quantizers_codes(run, name, scheme):
    x = torch.randn(5, 75) * torch.logspace(-20, 20, 5)[:, None]
    x[1, 3] = torch.inf
    expected = nybble.quantize(x, scheme)

    q = run(name, 5, 3, nybble.quantize(torch.ones_like(x), scheme), x)

    assert torch.equal(q.scales, expected.scales)
    assert torch.equal(q.data[[0, 2, 3, 4]], expected.data[[0, 2, 3, 4]])
    assert q.dequantize()[1, :32].isnan().all()


def test_the_kernels_of_a_module_share_its_variables(run):
    run("remember", 1, 1, torch.tensor([41], dtype=torch.int32))

    assert run("recall", 1, 1, torch.zeros(1, dtype=torch.int32)).item() == 41


def test_grids_and_blocks_have_three_dimensions(run):
    out = run("places", (2, 3, 4), [5, 2, 3], torch.zeros(4, 3, 2, 3, 2, 5, dtype=torch.int32))

    assert out.flatten().tolist() == list(range(720))


def test_shared_memory_and_barriers(run):
    x = torch.arange(3 * 77, dtype=torch.int32).view(3, 77)

    assert torch.equal(run("reverse", 3, 77, x.clone(), shared_bytes=77 * 4), 2 * x.flip(1))


def test_shuffles_and_votes(run):
    def expected(t):
        warp = range(t // 32 * 32, t // 32 * 32 + 32)
        return [
            (t // 8 * 8 + 3) << 33,
            t - 2 if t % 32 >= 2 else t,
            t + 2 if t % 16 < 14 else t,
            t ^ 1 if t % 32 < 16 else sum(warp[16:]),
            sum(1 << lane for lane, other in enumerate(warp) if other % 3 == 0),
            40,
            t // 4 * 4 + 1,
        ]

    assert run("warps", 1, 64, torch.zeros(7, 64, dtype=torch.int64)).T.tolist() == list(map(expected, range(64)))


def test_threads_that_poll_let_the_others_run(module):
    order = torch.zeros(4, dtype=torch.int32)

    module["take_turns"].launch(1, 128, torch.zeros(1, dtype=torch.int32), order)

    assert order.tolist() == [3, 2, 1, 0]

    module["wait_for_last"].launch(4, 64, torch.zeros(1, dtype=torch.int32), order, cooperative=True)
    assert order.tolist() == [7] * 4
    with pytest.raises(nybble.DeviceError, match="deadlock"):  # the last block is not resident
        module["wait_for_last"].launch(4, 64, torch.zeros(1, dtype=torch.int32), order)


def test_a_grid_sync_joins_blocks_that_keep_their_shared_memory(run):
    x = torch.arange(12, dtype=torch.int32)

    assert torch.equal(run("rotate", 12, 40, x.clone(), 5, cooperative=True), x.roll(-5) + 100 * x)


def test_a_launch_that_would_hang_is_refused(run):
    x = torch.zeros(4, dtype=torch.int32)
    with pytest.raises(nybble.ArgumentError, match="syncs the grid: expected cooperative=True"):
        run("rotate", 4, 32, x, 1)
    with pytest.raises(nybble.ArgumentError, match="grid has 100000 blocks, expected at most"):
        run("rotate", 100000, 32, x, 1, cooperative=True)


def test_the_cooperative_limit_is_exact(module):
    most = module["rotate"].max_cooperative_blocks(2, device="cpu")
    x = torch.zeros(most + 1, dtype=torch.int32)

    module["rotate"].launch(most, 2, x, 1, cooperative=True)

    assert x[most - 1] == 100 * (most - 1)
    with pytest.raises(nybble.ArgumentError, match=f"at most {most}"):
        module["rotate"].launch(most + 1, 2, x, 1, cooperative=True)


Y, X = torch.zeros(8), torch.zeros(8).bfloat16()


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("axpy", (Y, X, 1.0), TypeError, "axpy: got 3 arguments, expected 4"),
        ("axpy", (Y, Y, 1.0, 8), TypeError, "argument 2 is an array of float32, expected an array of bfloat16"),
        ("axpy", (Y, X, 1.0, 8.0), TypeError, "argument 4 is a float, expected a scalar for int32"),
        ("axpy", (Y, X, 1.0, 2**31), ValueError, "argument 4 is 2147483648, expected int32"),
        ("axpy", (Y, X, Y, 8), TypeError, "argument 3 is an array of float32, expected a scalar"),
        ("axpy", (Y, 4096, 1.0, 8), TypeError, "argument 2 is an integer, expected an array"),
        ("axpy", (Y, X, "1", 8), TypeError, "argument 3 is a str"),
        ("axpy", (Y, X, b"1234", 8), TypeError, "argument 3 is 4 bytes, expected a scalar"),
        ("axpy", (Y[::2], X, 1.0, 4), ValueError, "argument 1 has shape .* expected a contiguous array"),
        ("first_of_four", (Y, Y[1:]), ValueError, "argument 2 is misaligned"),
        ("copy", (Y, torch.zeros(2, 3, 4).transpose(0, 1)), ValueError, "leading dimensions that merge"),
        ("dequantize", (Y, Y), TypeError, "expected a QuantizedTensor"),
    ],
)
def test_wrong_arguments_are_refused(run, name, arguments, error, message):
    with pytest.raises(error, match=message) as caught:
        run(name, 1, 1, *arguments)

    assert isinstance(caught.value, nybble.NybbleError)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": -1}, "grid is"),
        ({"grid": (1, 65536)}, "grid is"),
        ({"grid": 1.0}, "grid is 1.0"),
        ({"block": (1, 1, 1, 1)}, "block is"),
        ({"block": (64, 32)}, "2048 threads"),
        ({"shared_bytes": 2**20}, "shared_bytes is"),
        ({"stream": 5}, "expected None for arrays on the CPU"),
        ({"y": np.broadcast_to(np.float32(0), 1)}, "argument 1 is read-only"),
        ({"y": np.zeros(8, ">f4")}, "this machine's order"),
        ({"y": Y.to("meta")}, "is on device meta"),
    ],
)
def test_wrong_launches_are_refused(module, change, message):
    options = {"grid": 1, "block": 1, "y": Y} | change

    with pytest.raises(nybble.NybbleError, match=message):
        module["axpy"].launch(options.pop("grid"), options.pop("block"), options.pop("y"), X, 1.0, 1, **options)


@pytest.mark.parametrize("emulated", [gpu for gpu in ONE_GPU if gpu.is_emulated], ids=str)
def test_a_launch_takes_the_stream_of_its_arrays_or_the_given_one(module, emulated):
    x = np.array([6], np.int32)
    interface = x.__array_interface__ | {"stream": 99, "data": (x.ctypes.data | DEVICE_TAG, False)}
    like_cupy = types.SimpleNamespace(__cuda_array_interface__=interface, __dlpack_device__=lambda: (2, emulated.index))
    like_numba = types.SimpleNamespace(__cuda_array_interface__=interface)
    strays = counter("on other streams").value

    with emulated.active(), counter_at("device of pointers", emulated.index):
        assert counter("stream").value == STREAM
        module["remember"].launch(1, 1, torch.tensor([5], dtype=torch.int32))
        counter("stream").value = 99
        module["recall"].launch(1, 1, like_cupy)
        with pytest.raises(nybble.ArgumentError, match=f"argument 2 is on cpu, expected cuda:{emulated.index}"):
            module["take_turns"].launch(1, 1, like_numba, x)
        module["remember"].launch(1, 1, torch.from_numpy(x), stream=types.SimpleNamespace(cuda_stream=99))

    assert x[0] == 5
    assert counter("on other streams").value == strays


FAULTS = r"""#include <cooperative_groups.h>
__global__ void fault(nybble::View<int, 1> x, int kind) {
  extern __shared__ int shared[];
  if (kind == 0) { if (threadIdx.x < 16) __syncthreads(); else __syncwarp(); }
  if (kind == 1 && threadIdx.x < 32) __syncthreads();
  if (kind == 1 && threadIdx.x >= 32) __syncthreads();
  if (kind == 2 && blockIdx.x == 0) cooperative_groups::this_grid().sync();
  if (kind == 3) while (atomicCAS(&x[0], 1, 2) != 1) {}
  if (kind == 4) assert(threadIdx.x != 7);
  if (kind == 5) shared[threadIdx.x] = 0;
  if (kind == 6) x(threadIdx.x) = 0;
  if (kind == 7) x[0] = 9;
}
"""


@functools.cache
def faulty():
    return jit.compile(FAULTS, arch="cpu", defines={"NYBBLE_DEBUG": 1})["fault"]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (0, "deadlock.*waiting for lanes of the warp on line 4, 16 at __syncthreads on line 4"),
        (1, "deadlock.*32 at __syncthreads on line 5, 32 at __syncthreads on line 6"),
        (2, "deadlock: other blocks have exited.*64 at a grid sync on line 7"),
        (3, "deadlock.*64 polling memory on line 8"),
        (4, r"thread \(7, 0, 0\) of block \(0, 0, 0\), line 9: assertion failed: threadIdx.x != 7"),
        (5, "wrote past its dynamic shared memory"),
        (6, r"thread \(1, 0, 0\).*assertion failed"),
    ],
)
def test_a_fault_on_the_cpu_is_an_error_that_says_where(kind, message):
    x = torch.zeros(1, dtype=torch.int32)
    with pytest.raises(nybble.DeviceError, match=message):
        faulty().launch(2, 64, x, kind, cooperative=kind == 2)

    faulty().launch(2, 64, x, 7)
    assert x.item() == 9


def test_a_struct_can_come_from_ctypes(module):
    class Pair(ctypes.Structure):
        _fields_ = (("a", ctypes.c_int), ("b", ctypes.c_float))

    out = np.zeros(9)

    module["scalars"].launch(1, 1, out, False, 0, 0, 0, 0, 0, Pair(3, 2.5), out)

    assert out[6:].tolist() == [3, 2.5, 0]
