"""The number types of users' kernels, against PyTorch and ml_dtypes."""

import functools
import operator

import ml_dtypes
import numpy as np
import pytest
import torch
from gpus import one_gpu

import nybble
from nybble import jit

pytestmark = pytest.mark.cpu_only

EXACT = ["abs", "floor", "ceil", "trunc", "rint", "sqrt", "reciprocal", "-"]
NEARLY = ["rsqrt", "exp", "exp2", "exp10", "log", "log2", "log10", "tanh", "erf", "sin", "cos"]
BINARY = {"a + b": operator.add, "a - b": operator.sub, "a * b": operator.mul, "a / b": operator.truediv}
BINARY |= {"min(a, b)": torch.minimum, "max(a, b)": torch.maximum, "a < b": operator.lt, "a <= b": operator.le}
BINARY |= {"a == b": operator.eq, "a != b": operator.ne, "(bf16(a) *= b) += b": lambda a, b: a * b + b}
BINARY |= {"fma(a, b, b)": lambda a, b: (a.double() * b.double() + b.double()).float()}
NARROW = {"E4M3": "float8_e4m3fn", "E5M2": "float8_e5m2", "E4M3Fnuz": "float8_e4m3fnuz", "E5M2Fnuz": "float8_e5m2fnuz"}
NARROW |= {"E2M3": "float6_e2m3fn", "E3M2": "float6_e3m2fn", "E2M1": "float4_e2m1fn"}
DIRECTIONS = ["kNearest", "kZero", "kNegative", "kPositive"]


def kernel(name, parameters, load, expressions):
    rows = "".join(f"  out({row}, i) = {expression};\n" for row, expression in enumerate(expressions))
    return f"__global__ void {name}({parameters}) {{\n  int i = blockIdx.x * 256 + threadIdx.x; {load};\n{rows}}}\n"


SOURCE = "using namespace nybble;\n" + "".join(
    [
        kernel("unary", "View<bf16> out, const bf16* x", "auto a = x[i]", [f"{f}(a)" for f in EXACT + NEARLY]),
        kernel("binary", "View<bf16> out, const bf16* x, const bf16* y", "auto a = x[i], b = y[i]", BINARY),
        kernel(
            "narrow", "View<float> out, const bf16* x", "auto a = x[i]", [f"{t}(a)" for t in [*NARROW, "f16", "E8M0"]]
        ),
        kernel("directed", "View<bf16> out, const float* x", "", [f"bf16(x[i], Toward::{d})" for d in DIRECTIONS]),
        'static_assert(bf16(1.00390625 + 1e-12) == 1.0078125F, "a double is rounded once");\n',
        "static_assert(E2M1(2) * E2M1(2.5F) == 4 && E2M1(3) * E2M1(3) == 6 && sizeof(E2M1) == 1);\n",
    ]
)
EVERY = torch.arange(65536, device="cpu").to(torch.uint16).view(torch.bfloat16)


@functools.cache
def module():
    return jit.compile(SOURCE, arch="cpu")


def results(name, rows, dtype, *inputs):
    out = torch.empty(rows, len(inputs[0]), dtype=dtype, device=inputs[0].device)
    module()[name].launch(len(inputs[0]) // 256, 256, out, *inputs)
    return out


def assert_same(ours, expected, label):
    torch.testing.assert_close(
        ours, expected.to(ours.dtype), rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{label}: {m}"
    )


def test_unary_operations_on_every_bfloat16():
    special = {"rint": torch.round, "-": torch.neg, "exp10": lambda x: 10**x}

    for name, ours in zip(EXACT + NEARLY, results("unary", len(EXACT + NEARLY), torch.bfloat16, EVERY), strict=True):
        truth = (special.get(name) or getattr(torch, name))(EVERY.double())
        if name in EXACT:
            assert_same(ours, truth, name)
            assert torch.equal(ours.signbit()[~truth.isnan()], truth.signbit()[~truth.isnan()]), name
            continue
        if name in ("sin", "cos"):
            assert ours[EVERY.abs() >= 2**40].isnan().all()
            ours, truth = ours[EVERY.abs() <= 2**24], truth[EVERY.abs() <= 2**24]
        # It is the nearest to the truth, unless that is within a float32's error of a tie.
        candidates = [(truth * (1 + error)).bfloat16() for error in (-(2**-16), 2**-16)]
        assert ((ours == candidates[0]) | (ours == candidates[1]) | (ours.isnan() & truth.isnan())).all(), name


def test_binary_operations_are_pytorchs():
    edges = torch.tensor(
        [0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 1e-40, 3e38, 0.5, 3, 7, -9, 1e-20, 255, 256]
    )
    a = torch.cat([EVERY, EVERY, edges.bfloat16().repeat(16)])
    near = (EVERY * torch.randn(65536)).bfloat16()
    b = torch.cat([EVERY[torch.randperm(65536)], near, edges.bfloat16().repeat_interleave(16)])

    for (name, function), ours in zip(BINARY.items(), results("binary", len(BINARY), a.dtype, a, b), strict=True):
        assert_same(ours, function(a, b), name)


def test_narrow_types_round_as_ml_dtypes_does_and_saturate():
    *narrow, half, power = results("narrow", len(NARROW) + 2, torch.float32, EVERY)
    finite = EVERY.isfinite()

    for (name, theirs), ours in zip(NARROW.items(), narrow, strict=True):
        dtype = getattr(ml_dtypes, theirs)
        largest = float(ml_dtypes.finfo(dtype).max)
        expected = EVERY[finite].float().clamp(-largest, largest).numpy().astype(dtype).astype(np.float32)
        assert_same(ours[finite], torch.from_numpy(expected), name)
        assert "float8" not in theirs or not ours[~finite].isfinite().any()
    assert_same(half, EVERY.half(), "f16")
    assert_same(power, nybble.decode(nybble.encode(EVERY, "e8m0"), "e8m0"), "E8M0")


def test_directed_rounding_takes_the_neighbour():
    x = torch.cat([torch.randint(-(2**31), 2**31, (4096,), dtype=torch.int32).view(torch.float32), EVERY.float()])
    x[:4] = torch.tensor([3.4e38, -3.4e38, 1e-45, -1e-45])
    x = torch.where(x.isnan(), 0, x)
    grid = EVERY[~EVERY.isnan()].float().sort().values
    down, up = grid[torch.searchsorted(grid, x, right=True) - 1], grid[torch.searchsorted(grid, x)]

    for name, ours, expected in zip(
        DIRECTIONS, results("directed", 4, torch.bfloat16, x), (x, torch.where(x < 0, up, down), down, up), strict=True
    ):
        assert_same(ours, expected, name)


@one_gpu
def test_a_gpu_gives_the_same_values(gpu):
    arguments = ("unary", len(EXACT + NEARLY), torch.bfloat16, EVERY)

    assert_same(gpu.run(results, *arguments), results(*arguments), "unary")
