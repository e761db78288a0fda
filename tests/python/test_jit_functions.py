"""`jit.function` on its own: values, gradients, arguments and generated source."""

import copy
import math
import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from reference import has_nan
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized, threads
from traced import (
    FORMATS,
    NAMES,
    UNARY,
    every_bfloat16,
    every_operation,
    every_rounding,
    gated,
    mish,
    plain_gated,
    reference,
)

import nybble
from nybble import jit

SPECIAL = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0, -3.0, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("name", [name for name in UNARY if name not in ("silu", "gelu")])
def test_a_function_is_within_three_ulps_over_the_whole_range(name):
    x = every_bfloat16()
    x = torch.cat([x, x * (1 + torch.rand_like(x) / 128), 3 * torch.randn(50000)])
    x = x[x.abs() < 2**24] if name in ("sin", "cos") else x
    exact = reference(name, x.double(), None)
    floor = {"sin": 2**-23, "cos": 2**-23, "sigmoid": 2**-126}.get(name, 2**-149)

    actual = every_operation(x, x, NAMES.index(name))

    finite = exact.float().isfinite()
    assert_same(actual[~finite], exact.float()[~finite])
    ulp = torch.ldexp(torch.ones_like(exact), exact.frexp().exponent - 24) * (exact != 0)
    assert ((actual - exact).abs() <= (3 * ulp).clamp(min=floor))[finite].all()


def test_gelu_is_accurate_to_the_size_of_its_argument():
    x = torch.cat([torch.linspace(-7, 7, 200001), every_bfloat16().nan_to_num()])

    error = every_operation(x, x, NAMES.index("gelu")) - reference("gelu", x.double(), None)

    assert (error.abs() <= 2**-22 * x.double().abs() + 2**-149).all()


@pytest.mark.parametrize("name", NAMES)
def test_values_and_gradients_are_pytorchs(name):
    corners = torch.cartesian_prod(*[torch.tensor(SPECIAL[:9])] * 2).T
    x, y = (part.requires_grad_() for part in torch.cat([2 * torch.randn(2, 500), corners], 1))
    doubles = [part.detach().double().requires_grad_() for part in (x, y)]
    grad = torch.randn_like(x)

    actual, expected = every_operation(x, y, NAMES.index(name)), reference(name, *doubles)

    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=1e-6, equal_nan=True)
    wanted = torch.autograd.grad(expected, doubles, grad.double(), materialize_grads=True)
    for ours, theirs in zip(torch.autograd.grad(actual, [x, y], grad), wanted, strict=True):
        defined = theirs.isfinite() & expected.isfinite()
        torch.testing.assert_close(ours[defined], theirs.float()[defined], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["pow", "minimum", "maximum", "clamp"])
def test_special_values_are_pytorchs_but_no_nan_is_lost(name):
    x, y = torch.cartesian_prod(*[torch.tensor(SPECIAL)] * 2).T.contiguous()
    expected = reference(name, x, y).masked_fill(x.isnan() | y.isnan(), math.nan)

    torch.testing.assert_close(every_operation(x, y, NAMES.index(name)), expected, equal_nan=True)


@pytest.mark.parametrize("name", FORMATS)
def test_round_to_is_the_codec(name):
    x = torch.cat([every_bfloat16(), every_bfloat16() * 1.00390625, 3 * torch.randn(5000)])
    if name in nybble.FORMATS:
        refused = ~x.isfinite() & (not has_nan(name))
        expected = nybble.decode(nybble.encode(x.masked_fill(refused, 0), name), name).masked_fill(refused, math.nan)
    else:
        expected = x.to(getattr(torch, name)).float()

    assert_same(every_rounding(x, x, FORMATS.index(name)), expected)


def test_rounding_each_step_gives_bfloat16_arithmetic_and_passes_gradients():
    narrow = jit.function(lambda a, b: jit.round_to(jit.round_to(a * b, torch.bfloat16) + a, "bfloat16"))
    a, b = torch.randn(2, 999, dtype=torch.bfloat16)

    result = narrow(a, b.requires_grad_())

    assert_same(result, a * b + a)
    assert_same(torch.autograd.grad(result, b, torch.ones_like(a))[0], a)


def test_every_instruction_set_and_thread_count_gives_the_same_bits(target):
    x = 4 * torch.randn(301, 333)
    with threads(1):
        actual = mish(x)
    if target in nybble.cpu.targets():
        nybble.cpu.set_target(nybble.cpu.targets()[0])

    with threads(3):
        assert_same(actual, mish(x))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((), ()),
        ((70001,), (70001,)),
        ((5, 1), (1, 131)),
        ((3, 70, 97), (3, 1, 97)),
        ((2, 1, 3, 1, 5), (4, 1, 2, 5)),
        ((2000, 3), (3,)),
        ((40, 2100), ()),
        ((0, 8), (8,)),
        ((3, 0), (1,)),
    ],
)
def test_arguments_broadcast_with_any_strides(left, right):
    def reversed_dimensions(x):
        return x.permute(tuple(reversed(range(x.ndim))))

    def column_major(x):
        return reversed_dimensions(reversed_dimensions(x).contiguous())

    for layout in (torch.clone, column_major, lambda x: torch.stack([x, x], -1)[..., 0]):
        x, gate = layout(torch.randn(left)), layout(torch.randn(right))

        assert_same(gated(x, gate), plain_gated(x, gate))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_result_has_the_type_that_the_arguments_share(dtype):
    x, gate = torch.randn(2, 33, 1100).to(dtype)

    assert_same(gated(x, gate), plain_gated(x, gate).to(dtype))
    assert_same(gated(x, gate.float()), plain_gated(x, gate))
    assert_same(gated(x, 1.5), plain_gated(x, torch.tensor(1.5)).to(dtype))
    assert_same(gated(x.float(), gate.float(), out_dtype=dtype), plain_gated(x, gate).to(dtype))


@pytest.mark.cpu_only
@pytest.mark.parametrize("compiler", ["c++", "clang++"])
def test_either_compiler_rounds_to_bfloat16_with_subnormals(compiler, monkeypatch):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    monkeypatch.setenv("CXX", compiler)
    factor = 1 + len(compiler) / 256  # so that each compiles a function of its own
    x = every_bfloat16().view(-1, 128)[:, :101].bfloat16()

    assert_same(jit.function(lambda x: x * factor)(x), (x.float() * factor).bfloat16())


@pytest.mark.cpu_only
def test_numpy_arrays_give_numpy_arrays():
    x = np.random.default_rng(0).standard_normal((7, 90), np.float32)[::-1, ::-2]
    expected = plain_gated(torch.tensor(x.copy()), torch.tensor(-2.0))

    assert isinstance(gated(x, -2), np.ndarray)
    assert_same(gated(x, -2), expected)
    assert_same_quantized(gated(x, -2, out_scheme="mxfp4"), nybble.quantize(expected.numpy(), "mxfp4"))
    for mixed in [(x, expected), (expected, x)]:
        with pytest.raises(nybble.ArgumentTypeError, match="argument 2"):
            gated(*mixed)


@pytest.mark.parametrize("variant", VARIANTS)
def test_quantized_arguments_count_as_their_values(variant):
    for shape, axis in [((37, 1100), "row"), ((2, 35, 70), "row"), ((48, 50), "column"), ((75,), "row")]:
        q = nybble.quantize(torch.randn(shape), VARIANTS[variant], axis=axis)
        for other in (torch.randn(shape), torch.randn(2, *shape)):
            assert_same(gated(other, q), plain_gated(other, q.dequantize()))
        assert_same(gated(q, q), plain_gated(q.dequantize(), q.dequantize()))


def test_gradients_sum_over_broadcasts_and_have_gradients():
    def second_order(f):
        generator = torch.Generator(torch.get_default_device()).manual_seed(0)
        x, gate = (torch.randn(shape, generator=generator, requires_grad=True) for shape in [(3, 4, 40), (4, 40)])
        first = torch.autograd.grad(f(x, gate).square().sum(), [x, gate], create_graph=True)
        return *first, *torch.autograd.grad(first[1].square().sum(), [x, gate])

    torch.testing.assert_close(second_order(gated), second_order(plain_gated), rtol=1e-4, atol=1e-4)


def test_a_gradient_passes_a_quantized_argument_by():
    q, gate = nybble.quantize(torch.randn(8, 64), "nvfp4"), torch.randn(8, 64, requires_grad=True)
    grad = torch.randn(8, 64)

    gradients = [torch.autograd.grad(y, gate, grad) for y in (gated(q, gate), plain_gated(q.dequantize(), gate))]

    torch.testing.assert_close(*gradients)


def test_it_compiles_into_one_graph():
    def model(x, gate, q):
        y = gated(gated(x, gate), q) + gated(x, x)
        return y, gated(y, 2.0, out_scheme="nvfp4"), gated(q, y, out_scheme=VARIANTS["fp8_block2d"])

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (8, 13):
        x, gate = torch.randn(rows, 70, requires_grad=True), torch.randn(70, requires_grad=True)
        q = nybble.quantize(torch.randn(rows, 70), "nvfp4")

        (y, *copies), (expected, *expected_copies) = compiled(x, gate, q), model(x, gate, q)

        assert_same(y, expected)
        for actual, wanted in zip(copies, expected_copies, strict=True):
            assert_same_quantized(actual, wanted)
            assert_same(actual.dequantize(), wanted.dequantize())
        for actual, wanted in zip(*[torch.autograd.grad(r.sum(), [x, gate]) for r in (y, expected)], strict=True):
            assert_same(actual, wanted)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_meta_device_gives_the_real_shapes(variant):
    def described(q):
        parts = [(part.shape, part.dtype) for part in (q.data, q.scales, q.stored_global) if part is not None]
        return parts, q.shape, q.dtype, q.global_form

    for shape in [(2, 35, 71), (40,)]:
        x = torch.ones(shape)
        real, meta = (gated(y, y, out_scheme=VARIANTS[variant]) for y in (x, x.to("meta")))

        assert described(meta) == described(real)


def test_loops_and_calls_unroll_and_parameters_have_names_and_defaults():
    @jit.function
    def repeated(x, gate, *, shift=0.5):
        for _ in range(3):
            x = gated(x, gate=gate) + shift
        return x

    x, gate = torch.randn(2, 50)

    for function in (repeated, copy.deepcopy(repeated), pickle.loads(pickle.dumps(repeated))):
        for shift, options in [(0.5, {}), (-3, {"shift": -3})]:
            expected = x
            for _ in range(3):
                expected = plain_gated(expected, gate) + shift
            assert_same(function(x, gate=gate, **options), expected)


def test_a_long_trace_needs_no_recursion_and_repeats_nothing():
    def long(x):
        for _ in range(1500):
            x = (x + 1) * (x + 1)
        return x

    assert jit.function(long).source.count("const float _") == 3000


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x > 0 else 0, "jit.where"),
        (lambda x: max(x, 0), "jit.maximum"),
        (lambda x: math.exp(x), "jit.exp"),
        (lambda x: torch.sigmoid(x), "PyTorch's sigmoid"),
        (lambda x: x.tanh(), "jit.tanh"),
        (lambda x: x % 2, "jit.floor"),
        (lambda x: x * np.ones(3), "ndarray, expected a number"),
        (lambda x: jit.where(x, 1, 0), "expected a condition"),
        (lambda x: (x, x), "returned a tuple"),
        (lambda x: jit.round_to(x, "e9m9>(0);"), "expected one of: bfloat16"),
        (lambda x: jit.function(lambda y: x + y)(x), "traced value of another"),
        (lambda x: mish(x, out_scheme="fp8"), "inside another function"),
        (lambda: 1, "0 parameters"),
        (lambda *xs: xs[0], r"\*xs"),
        (lambda x, seed: x, "seed"),
        (3, "expected a Python function"),
    ],
)
def test_what_cannot_be_traced_is_refused_when_it_is_defined(body, message):
    with pytest.raises(nybble.NybbleError, match=message):
        jit.function(body)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gated(x), nybble.ArgumentTypeError, "got 1 arguments, expected: x, gate"),
        (lambda x: gated(x, x, x=x), nybble.ArgumentTypeError, "expected: x, gate"),
        (lambda x: gated(1, 2), nybble.ArgumentTypeError, "only numbers"),
        (lambda x: gated(x, x.long()), nybble.ArgumentTypeError, "argument 2"),
        (lambda x: gated(None, 1), nybble.ArgumentTypeError, "argument 1"),
        (lambda x: gated(x, "1"), nybble.ArgumentTypeError, "argument 2 is a str"),
        (lambda x: gated(x, x[:, :3]), nybble.ShapeError, r"argument 2 has shape \[2, 3\]"),
        (lambda x: gated(x, x, out_dtype=torch.int8), nybble.ArgumentTypeError, "out_dtype"),
        (lambda x: gated(x, x, seed=1), nybble.ArgumentError, "seed needs an out_scheme"),
        (lambda x: gated(x[0, 0], 1, out_scheme="fp8"), nybble.ShapeError, "no rows"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 4))


@pytest.mark.cpu_only
def test_names_and_paths_never_become_code(monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # where a build with line numbers stays
    namespace = {}
    text = "def f(float, größe, _3, inputs, nybble, gradient): return float - größe * _3 + inputs / nybble + gradient"
    exec(compile(text, '/a b/"; ??/ */ é\\\n#error $(x) \udcff.py', "exec"), namespace)
    namespace["f"].__name__ = 'f(); #error "\udcff'
    inputs = torch.rand(6, 9) + 1

    function = jit.function(namespace["f"], lineinfo=True)

    assert_same(function(*inputs), namespace["f"](*inputs))
    assert "#error" not in function.source
    assert function.source.isascii()


@pytest.mark.cpu_only
def test_a_missing_compiler_is_a_typed_error(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    fresh, x = jit.function(lambda x: x + 41), torch.ones(64, 64)

    for call in (lambda: fresh(x), lambda: nybble.matmul(x, x, activation=fresh)):
        with pytest.raises(nybble.DeviceError, match="no-such-compiler"):
            call()


DEBUGGED = """import numpy as np
from nybble import jit

@jit.function(debug=True)
def leaky(signal, slope):
    scaled = signal * slope
    return jit.maximum(signal, scaled)

leaky(np.full(3, -8, np.float32), 0.25)
"""


@pytest.mark.cpu_only
@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_a_debugger_stops_at_pythons_line_and_names_the_arguments(tmp_path):
    (tmp_path / "my model.py").write_text(DEBUGGED)
    commands = ["handle SIGSTOP SIGCONT nostop", "set breakpoint pending on", "break 'my model.py':6", "run", "kill"]
    gdb = ["gdb", "-nx", "-batch", *[word for command in commands for word in ("-ex", command)], "--args"]
    environment = os.environ | {"DEBUGINFOD_URLS": "", "TMPDIR": str(tmp_path)}

    run = subprocess.run(
        [*gdb, sys.executable, tmp_path / "my model.py"], env=environment, capture_output=True, text=True, timeout=200
    )

    if "ptrace" in run.stderr:
        pytest.skip("this system does not let gdb trace a process")
    assert re.search(r"signal=-8, slope=0.25.*my model.py:6\n6\s+scaled = signal \* slope", run.stdout), run.stderr
