import math

import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized, threads, values_of, whole_runs

import nybble
from nybble import tuning

ACTIVATIONS = {
    None: lambda z: z,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda z: F.gelu(z, approximate="tanh"),
    "silu": F.silu,
}
BOUNDS = {"fp32": 0, "bf16": 2**-7, "tf32": 2**-10, "bf16x3": 2**-15, "tf32x3": 2**-21, "bf16x6": 2**-24}
CUT_PRECISIONS = [name for name in BOUNDS if name != "fp32"]
LAYOUTS = ["rows", "rows", "columns", "gaps", "offset"]
KINDS = [torch.float32] * 6 + [torch.bfloat16] * 6 + [torch.float16] * 2 + list(VARIANTS.values())


def laid_out(x, layout):
    if layout == "columns":
        return x.mT.contiguous().mT
    if layout == "gaps":
        return torch.stack([x, x * math.nan], -1)[..., 0]
    return torch.cat([x[..., :1] * math.nan, x], -1)[..., 1:] if layout == "offset" and x.shape[-1] else x


def operand(draw, kind, shape, is_b):
    """An operand, whether it is to be transposed, and its values."""
    x = torch.randn(shape) / (max(shape[-2], 1) ** 0.5 if is_b else 1)
    transposed = draw(st.booleans())
    x = x.mT.contiguous() if transposed else x
    if isinstance(kind, torch.dtype):
        x = laid_out(x.to(kind), draw(st.sampled_from(LAYOUTS)))
    else:
        along_sum = draw(st.sampled_from([True, True, True, False]))
        x = nybble.quantize(x, kind, axis="row" if (transposed == is_b) == along_sum else "column")
    return x, transposed, (values_of(x).mT if transposed else values_of(x)).double()


def assert_near(actual, expected, allowed):
    limits = torch.finfo(actual.dtype)
    assert actual.shape == expected.shape
    allowed = allowed + limits.eps / 2 * (expected.abs() + allowed) + limits.tiny
    assert ((actual.double() - expected).abs() <= allowed).all()


@st.composite
def problems(draw):
    kinds = draw(st.tuples(st.sampled_from(KINDS), st.sampled_from(KINDS)))
    sides = st.one_of(st.integers(0, 40), st.sampled_from([64, 97, 210]))
    m, n = draw(sides), draw(sides)
    k = whole_runs(draw(st.one_of(st.integers(0, 70), st.sampled_from([256, 300, 700]))), *kinds)
    a_batch, b_batch = draw(
        st.sampled_from([((), ())] * 3 + [((3,), (3,)), ((2, 3), ()), ((2, 1), (3,)), (None, None)])
    )
    options = {}
    if a_batch is None:
        sizes = options["group_sizes"] = draw(st.lists(st.sampled_from([0, 1, 7, 20, 33]), min_size=1, max_size=9))
        m, a_batch, b_batch = sum(sizes), (), (len(sizes),)
    a, options["transpose_a"], a64 = operand(draw, kinds[0], (*a_batch, m, k), False)
    b, options["transpose_b"], b64 = operand(draw, kinds[1], (*b_batch, k, n), True)
    if torch.float32 in kinds:
        options["precision"] = draw(st.sampled_from(list(BOUNDS)))
    return a, b, a64, b64, options


def product(a, b, sizes):
    return (
        a @ b if sizes is None else torch.cat([rows @ matrix for rows, matrix in zip(a.split(sizes), b, strict=True)])
    )


@settings(max_examples=200)
@given(problem=problems(), data=st.data())
def test_any_product_matches_float64_with_the_same_bits_under_every_solution(target, problem, data):
    a, b, a64, b64, options = problem
    sizes = options.get("group_sizes")
    z, size = product(a64, b64, sizes), product(a64.abs(), b64.abs(), sizes)
    stack = (len(sizes),) if sizes else z.shape[:-2]

    def maybe():
        return data.draw(st.sampled_from([False, False, True]))

    def tensor(shape, layouts=LAYOUTS):
        x = torch.randn(shape).to(data.draw(st.sampled_from(DTYPES)))
        return laid_out(x, data.draw(st.sampled_from(layouts)))

    def for_each_row(x):
        return x.repeat_interleave(torch.tensor(sizes), 0) if sizes and x.ndim == 2 else x.unsqueeze(-2)

    if maybe():
        options["alpha"] = data.draw(st.sampled_from([-0.75, torch.tensor(0.5), torch.randn(z.shape[-1])]))
        z, size = z * options["alpha"], size * abs(options["alpha"])
    if maybe():
        options |= {"c": tensor(z.shape), "beta": 0.5}
        z, size = z + 0.5 * options["c"].double(), size + options["c"].abs()
    if maybe():
        options["bias"] = tensor((*(stack if maybe() else ()), z.shape[-1]), ["rows", "gaps"])
        z, size = z + for_each_row(options["bias"]), size + for_each_row(options["bias"]).abs()
    error = 1.01 * BOUNDS[options.get("precision", "fp32")] + (a64.shape[-1] + 16) * 2.0**-22
    z_allowed = (error + support.NARROW_SUMS * 2.0**-9) * size
    activation = options["activation"] = data.draw(st.sampled_from([None, *ACTIVATIONS]))
    y = ACTIVATIONS[activation](z)
    if maybe():
        options["aux"] = tensor(z.shape)
        if activation and maybe():
            saved = options["aux"].double().requires_grad_()
            options["backward"], y = True, torch.autograd.grad(ACTIVATIONS[activation](saved), saved, z)[0]
    allowed = 1.2 * z_allowed + (2e-6 * (1 + z.abs()) if activation else 0)
    options["out"] = tensor(z.shape)
    if maybe():
        options["amax"] = torch.tensor(math.nan)
    if maybe():
        options["bias_grad"] = tensor((*(stack if maybe() else ()), z.shape[-1]), ["rows"])
    written = [
        x for x in ("out", "aux", "amax", "bias_grad") if x in options and (x != "aux" or "backward" not in options)
    ]

    def run(solution):
        for name in written:
            options[name].fill_(math.nan)
        assert nybble.matmul(a, b, solution=solution, **options) is options["out"]
        return {name: options[name].clone() for name in written}

    results = run(None)

    assert_near(results["out"], y, allowed)
    if "aux" in results:
        assert_near(results["aux"], z, z_allowed)
    if "amax" in results:
        assert_near(results["amax"], F.pad(y.abs().flatten(), (0, 1)).max(), F.pad(allowed.flatten(), (0, 1)).max())
    if "bias_grad" in results:
        sums = [
            torch.stack([run.sum(0) for run in x.split(sizes)]) if sizes else x.sum(-2)
            for x in (y, allowed + 1e-5 * y.abs())
        ]
        assert_near(results["bias_grad"], *(x.sum_to_size(results["bias_grad"].shape) for x in sums))
    solutions = tuning.explain(a, b, **options).candidates
    if target in nybble.cpu.targets():
        solutions += ["blocked,strip=16,block=16,band=16,runs=2,threads=2", "per_group,threads=2"]
        solutions += [f"stream_{side}{how}" for side in "ab" for how in ("", ",strip=16,block=32,runs=2,threads=2")]
    for solution in data.draw(st.permutations(solutions))[:5]:
        try:
            with threads(2):
                again = run(solution)
        except nybble.ArgumentError as refusal:
            assert "does not support this problem" in str(refusal)  # noqa: PT017
            continue
        assert_near(again["out"], y, allowed)
        for name in written if target in nybble.cpu.targets() else ():
            assert_same(again[name], results[name], f"{name} under {solution}")


@pytest.mark.parametrize("precision", BOUNDS)
def test_each_precision_is_an_order_and_meets_its_bound(target, precision):
    a, b = torch.randn(300, 1) * torch.logspace(-15, 15, 300)[:, None], torch.randn(1, 200)

    error = (nybble.matmul(a, b, precision=precision) / (a.double() @ b.double()) - 1).abs().max()

    assert BOUNDS[precision] / 16 <= error <= 1.01 * BOUNDS[precision] + 2.0**-23


def parts_of(x, precision):
    parts = []
    for _ in range({"x3": 2, "x6": 3}.get(precision[-2:], 1)):
        tf32 = ((x.view(torch.int32) + 0x1000) & -0x2000).view(x.dtype)
        parts.append(x.bfloat16().float() if "bf16" in precision else tf32)
        x = x - parts[-1]
    return parts


@pytest.mark.parametrize("precision", CUT_PRECISIONS)
def test_the_parts_are_those_of_the_definition(target, precision):
    x = torch.cat([torch.randn(500), torch.tensor([1 + 2**-8, 1 + 2**-11, -1 - 3 * 2**-8, 1 + 3 * 2**-11])])
    expected = sum(parts_of(x, precision))

    assert_same(nybble.matmul(x[:, None], torch.ones(1, 1), precision=precision)[:, 0], expected)
    assert_same(nybble.matmul(torch.ones(1, 1), x[None], precision=precision)[0], expected)


@pytest.mark.parametrize("precision", ["bf16", "tf32", "bf16x3"])
@pytest.mark.parametrize("rows", [1, 3, 4, 5])
def test_a_few_rows_add_the_products_of_parts_that_the_definition_names(target, precision, rows):
    """Each column has one weight, so the terms that are left out are far above the rounding of a sum."""
    a, b = torch.randn(rows, 100), torch.randn(100).diag()
    a_parts, b_parts = parts_of(a, precision), parts_of(b, precision)
    pairs = [(x, w) for i, x in enumerate(a_parts) for w in b_parts[: len(b_parts) - i]]

    y = nybble.matmul(a, b, precision=precision)

    torch.testing.assert_close(y.double(), sum(x.double() @ w.double() for x, w in pairs), rtol=2**-22, atol=0)


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float16, *BOUNDS], ids=str)
def test_the_strides_of_plain_weights_change_no_bit_of_a_few_rows(target, kind):
    precision, dtype = (kind, torch.float32) if kind in BOUNDS else (None, kind)
    for rows, depth, cols in [(1, 1301, 35), (2, 64, 300), (3, 417, 1), (4, 200, 83)]:
        a, b = torch.randn(rows, depth, dtype=dtype), torch.randn(depth, cols, dtype=dtype)

        first, *others = (
            nybble.matmul(a, laid_out(b, layout), precision=precision, out_dtype=torch.float32)
            for layout in LAYOUTS[1:]
        )

        allowed = (BOUNDS.get(precision, 0) + 2**-20) * (a.double().abs() @ b.double().abs())
        assert ((first - a.double() @ b.double()).abs() <= allowed).all()
        for other in others:
            assert_same(other, first)


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_nan_reaches_the_result_and_its_amax(target, precision, activation):
    a, amax = torch.ones(3, 40), torch.zeros(())
    a[1, 39] = torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)  # rounding its bits would wrap around

    y = nybble.matmul(a, torch.ones(40, 5), precision=precision, activation=activation, amax=amax)

    assert y.isnan().sum(1).tolist() == [0, 5, 0]
    assert amax.isnan()


def test_with_beta_zero_the_old_output_is_not_read(target):
    out = torch.full((5, 7), math.nan)

    nybble.matmul(torch.ones(5, 32), torch.ones(32, 7), c=out, beta=0, out=out)

    assert (out == 32).all()


def test_an_output_multiplier_is_honoured(target):
    amax = torch.zeros(1)

    q = nybble.matmul(torch.ones(5, 32), torch.ones(32, 7), out_scheme="fp8", out_multiplier=0.5, amax=amax)

    assert (nybble.decode(q.data, "e4m3") == 16).all()
    assert (q.dequantize() == 32).all()
    assert amax.item() == 32


@pytest.mark.parametrize("name", [*VARIANTS, "stochastic"])
@pytest.mark.parametrize("shape", [(600, 40, 460), (3, 300, 700), (530, 300, 20), "groups", "batch"], ids=str)
def test_a_quantized_output_has_the_bits_of_the_quantized_float32_result(target, name, shape):
    scheme = VARIANTS.get(name) or nybble.scheme("mxfp4", rounding="stochastic")
    m, k, n = shape if isinstance(shape, tuple) else (50, 33, 300)
    a = torch.randn(*[3] * (shape == "batch"), m, k).bfloat16()
    w = torch.randn(*[3] * isinstance(shape, str), n, k).bfloat16()
    options = {"bias": torch.randn(n), "activation": "gelu", "group_sizes": [13, 0, 37] if shape == "groups" else None}

    q = nybble.matmul(a, w.mT, out_scheme=scheme, seed=5, **options)

    plain = nybble.matmul(a, w.mT, out_dtype=torch.float32, **options)
    assert_same_quantized(q, nybble.quantize(plain, scheme, seed=5))
    assert q.dtype == "bfloat16"


@pytest.mark.parametrize("shapes", [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 4, 5), (5,)), ((0, 4, 5), (5, 3))], ids=str)
def test_vectors_and_empty_batches_follow_numpy(shapes):
    a, b = (torch.randn(shape) for shape in shapes)
    c = torch.randn((a @ b).shape)

    torch.testing.assert_close(nybble.matmul(a, b, c=c, beta=2), a @ b + 2 * c)


@pytest.mark.cpu_only
def test_numpy_arrays_with_negative_strides_work_in_place():
    rng = np.random.default_rng(0)
    a, b, c = (rng.standard_normal(shape, dtype=np.float32)[::-1, ::-1] for shape in ((40, 33), (33, 50), (40, 50)))
    expected = a.astype(np.float64) @ b - c

    assert nybble.matmul(a, b, c=c, beta=-1, out=c) is c
    np.testing.assert_allclose(c, expected, atol=1e-4)


@pytest.mark.parametrize("shared", ["a", "b", "c", "shifted c", "bias", "aux"])
def test_an_output_may_share_memory_with_an_input(shared):
    memory = torch.randn(301, 300)
    out = memory[:300]
    inputs = {name: torch.randn(300, 300) for name in ("a", "b", "c", "aux")} | {"bias": torch.randn(300)}
    inputs[shared.split()[-1]] = {"shifted c": memory[1:], "bias": memory[0]}.get(shared, out)
    options = {"beta": 1, "activation": "silu", "backward": True}
    expected = nybble.matmul(**{name: x.clone() for name, x in inputs.items()}, **options)

    assert_same(nybble.matmul(**inputs, **options, out=out), expected)


def test_autograd_notices_a_write_to_a_tensor_that_it_saved():
    out, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    loss = (out * weight).sum()

    nybble.matmul(torch.ones(2, 2), torch.ones(2, 2), out=out)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.cpu_only
def test_another_family_runs_only_when_forced():
    if nybble.cpu.target() != "avx512_bf16":
        pytest.skip("bfloat16 runs on the float32 family here anyway")
    tiny = torch.full((4, 32), 2.0**-130).bfloat16()  # subnormal, which the bfloat16 instruction flushes
    b = torch.full((32, 4), 2.0**100).bfloat16()

    assert (nybble.matmul(tiny, b, solution="blocked,family=fp32") == 2.0**-25).all()
    assert not any("family" in solution for solution in tuning.explain(tiny, b).candidates)


def ones(*shape):
    return torch.ones(shape)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"b": ones(5, 3)}, r"a has shape \[2, 4\] and b \[5, 3\]"),
        (lambda: {"a": ones(2, 2, 4), "b": ones(3, 4, 3)}, "do not broadcast"),
        (lambda: {"a": ones()}, r"a has shape \[\]"),
        (lambda: {"beta": 1.0}, "beta is 1, but there is no c"),
        (lambda: {"c": ones(2, 3)}, "c is given, but beta is not"),
        (lambda: {"beta": "1", "c": ones(2, 3)}, "beta is a str"),
        (lambda: {"c": ones(3, 3), "beta": 1}, "c has shape"),
        (lambda: {"alpha": ones(2)}, "alpha has shape"),
        (lambda: {"alpha": None}, "alpha is a NoneType"),
        (lambda: {"bias": ones(2)}, r"bias has shape \[2\], expected \[3\]"),
        (lambda: {"activation": "tanh"}, "unknown activation 'tanh'"),
        (lambda: {"precision": "fp64"}, "unknown precision"),
        (lambda: {"a": ones(2, 4).half(), "b": ones(4, 3).half(), "precision": "bf16"}, "neither is one"),
        (lambda: {"backward": True, "activation": "relu"}, "backward needs"),
        (lambda: {"backward": True, "aux": ones(2, 3)}, "backward needs"),
        (lambda: {"out": ones(3, 2)}, "out has shape"),
        (lambda: {"out": ones(1, 3).expand(2, 3)}, "elements share memory"),
        (lambda: {"out": ones(2, 3).requires_grad_()}, "out requires a gradient"),
        (lambda: {"out": ones(2, 3), "out_dtype": torch.half}, "out is float32, but out_dtype is float16"),
        (lambda: {"out": ones(2, 3), "out_scheme": "fp8"}, "out_scheme excludes out"),
        (lambda: dict.fromkeys(("out", "aux"), ones(2, 3)), "out and aux share memory"),
        (lambda: {"out_multiplier": 2.0}, "out_multiplier needs an out_scheme"),
        (lambda: {"out_multiplier": 0, "out_scheme": "fp8"}, "expected a positive number"),
        (lambda: {"out_multiplier": 2.0, "out_scheme": "mxfp8"}, "out_multiplier needs a scheme with one"),
        (lambda: {"amax": ones(2)}, "amax has shape"),
        (lambda: {"bias_grad": ones(6)[::2]}, "expected a contiguous"),
        (lambda: {"b": ones(2, 4, 3), "group_sizes": [1, 0]}, "add up to 1, expected 2"),
        (lambda: {"b": ones(2, 4, 3), "group_sizes": [3, -1]}, "group_sizes holds 3"),
        (lambda: {"b": ones(2, 4, 3), "group_sizes": [2]}, "1 group_sizes need"),
        (lambda: {"b": ones(2, 4, 3), "group_sizes": [1.0, 1.0]}, "expected a sequence of integers"),
        (lambda: {"solution": "fastest"}, "unknown solution 'fastest'"),
        (lambda: {"solution": "blocked,strip"}, "expected a new parameter=value"),
    ],
)
def test_an_argument_is_honoured_or_refused(make, message):
    with pytest.raises(nybble.NybbleError, match=message):
        nybble.matmul(**{"a": ones(2, 4), "b": ones(4, 3)} | make())


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("token", "weight"), [(1e36, 1e-30), (1e-37, 1e30), (1e-39, 1e30)])
def test_a_few_extreme_tokens_give_the_ordinary_product(target, dtype, token, weight):
    x, w = torch.full((2, 256), token, dtype=dtype), nybble.quantize(torch.full((16, 256), weight), "mxfp8")

    y = nybble.linear(x, w, out_dtype=torch.float32)

    torch.testing.assert_close(y.double(), x.double() @ w.dequantize().double().T, rtol=1e-5, atol=0)


def test_the_strides_of_a_batch_change_no_bit():
    x, w = torch.randn(4, 4, 256).transpose(0, 1), nybble.quantize(torch.randn(64, 256), "mxfp4")

    assert_same(nybble.matmul(x, w, transpose_b=True), nybble.linear(x.contiguous(), w))


def test_outputs_may_interleave_but_not_overlap():
    a, b, memory = torch.ones(8, 4), torch.ones(4, 16), torch.zeros(8, 48)

    nybble.matmul(a, b, activation="squared_relu", out=memory[:, :16], aux=memory[:, 16:32], bias_grad=memory[3, 32:])

    assert memory[3, ::16].tolist() == [16, 4, 128]
    with pytest.raises(nybble.ArgumentError, match="out and aux share memory"):
        nybble.matmul(a, b, out=memory[:, :16], aux=memory[:, 15:31])


def test_the_amax_may_replace_the_output_multiplier():
    state = torch.tensor([0.5])

    q = nybble.matmul(torch.ones(5, 32), torch.ones(32, 7), out_scheme="fp8", out_multiplier=state, amax=state)

    assert (q.dequantize() == state).all()
    assert state.item() == 32
