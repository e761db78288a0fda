import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import every_code
from support import DTYPES, VARIANTS, assert_product, assert_same, threads, values_of, whole_runs

import nybble

KINDS = [*DTYPES, *VARIANTS.values()]
sides = st.one_of(st.integers(0, 70), st.sampled_from([97, 200, 300]))
depths = st.one_of(st.integers(0, 140), st.sampled_from([513, 1025, 2200]))


def operand(kind, rows, depth, spread=1.0, across=False):
    """`across` gives a column-major matrix, or one whose blocks do not run along the sum."""
    x = torch.randn(rows, depth) * (spread * torch.randn(depth // 32 + 1)).exp().repeat_interleave(32)[:depth]
    if isinstance(kind, torch.dtype):
        return (x.T.contiguous().T if across else x).to(kind)
    return nybble.quantize(x, kind, axis="column" if across else "row")


def check(a, w, bias=None, out_dtype=torch.float32):
    assert_product(nybble.linear(a, w, bias, out_dtype=out_dtype), values_of(a), values_of(w), bias)


@settings(max_examples=250)
@given(
    kinds=st.tuples(st.sampled_from(KINDS), st.sampled_from(KINDS)),
    shape=st.tuples(sides, sides, depths),
    across=st.tuples(*[st.sampled_from([False, False, True])] * 2),
    bias_dtype=st.sampled_from([None, *DTYPES]),
    out_dtype=st.sampled_from(DTYPES),
)
def test_any_pair_of_operands_matches_float64(target, kinds, shape, across, bias_dtype, out_dtype):
    m, n, k = *shape[:2], whole_runs(shape[2], *kinds)
    bias = None if bias_dtype is None else torch.randn(n, 2, dtype=bias_dtype)[:, 0]

    check(operand(kinds[0], m, k, across=across[0]), operand(kinds[1], n, k, across=across[1]), bias, out_dtype)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32, "itself"], ids=str)
def test_a_few_tokens_match_float64(target, name, kind):
    kind = VARIANTS[name] if kind == "itself" else kind
    for tokens, lines, depth in [(1, 35, 1301), (2, 17, 64), (3, 1, 2048), (7, 48, 417), (8, 33, 640), (12, 40, 608)]:
        depth = whole_runs(depth, kind, VARIANTS[name])
        check(operand(kind, tokens, depth), operand(VARIANTS[name], lines, depth), torch.randn(lines))


@pytest.mark.parametrize("tokens", [1, 4, 16])
@pytest.mark.parametrize("format", sorted(set(nybble.FORMATS) - {"e8m0", "e2m1"}))
def test_every_code_of_a_weight_has_its_value(target, format, tokens):
    codes = torch.tensor(every_code(format))
    data = torch.zeros(len(codes), 128, dtype=torch.uint8)
    data[torch.arange(len(codes)), torch.arange(len(codes)) % 128] = codes
    w = nybble.QuantizedTensor.from_parts(data, torch.ones(1, 1), nybble.scheme("fp8", format=format), data.shape)

    y = nybble.linear(torch.ones(tokens, 128).bfloat16(), w, out_dtype=torch.float32)

    assert_same(y, nybble.decode(codes, format).expand(tokens, -1) + 0)


@pytest.mark.parametrize("tokens", [1, 4, 16])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxfp8", "fp8_block"])
def test_a_nan_scale_of_a_weight_spoils_its_line(target, name, tokens):
    w = nybble.quantize(torch.randn(20, 288), name)
    w.scales[5, -1] = 255 if w.scales.dtype == torch.uint8 else math.nan

    y = nybble.linear(torch.zeros(tokens, 288).bfloat16(), w)

    assert (y.isnan() == (torch.arange(20) == 5)).all()


FP4 = ["mxfp4", "nvfp4", "nvfp4_2d", "nvfp4_rows", "fp4_row", "fp4_block_f32"]


@pytest.mark.parametrize("names", list(itertools.product(FP4, FP4)), ids="-".join)
@pytest.mark.parametrize("spread", [0.0, 0.4, 3.0])
def test_pairs_of_fp4_operands_match_float64(target, names, spread):
    check(operand(VARIANTS[names[0]], 37, 1301, spread), operand(VARIANTS[names[1]], 85, 1301, spread))


INTEGERS = [nybble.scheme("mxint8"), nybble.scheme("mxint8", block=(1, 128)), nybble.scheme("mxfp4")]


@pytest.mark.parametrize("tokens", INTEGERS, ids=["mxint8", "mxint8_128", "mxfp4"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "nvfp4_2d", "nvfp4_rows", "mxint8"])
def test_tokens_of_integers_match_float64(target, tokens, name):
    for rows, lines, depth in [(1, 35, 1301), (5, 1, 256), (16, 17, 512), (23, 40, 5000), (47, 33, 777), (90, 50, 640)]:
        check(operand(tokens, rows, depth), operand(VARIANTS[name], lines, depth), torch.randn(lines))


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "mxint8"])
def test_the_largest_int8_sums_do_not_overflow(target, rows, name):
    x = torch.full((20, 1024), 1.5)
    x[:, :32] /= 4
    for code, sign in itertools.product((127, 128), (1, -1)):
        a = nybble.quantize(torch.ones(rows, 1024), "mxint8")
        a.data.fill_(code)
        check(a, nybble.quantize(sign * x, name))
        check(nybble.quantize(sign * x, name), a)


@pytest.mark.parametrize("rows", [3, 20, 100])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_nans_and_zeros_among_integers_stay_in_their_lines(target, rows, name):
    x = torch.randn(rows, 800)
    x[0] = x[1, 64:600] = 0
    x[2, 799] = math.nan
    a, w = nybble.quantize(x, "mxint8"), nybble.quantize(torch.randn(20, 800), name)
    w.scales[5, 0] = 255

    y = nybble.linear(a, w)

    assert (y.isnan() == ((torch.arange(rows) == 2)[:, None] | (torch.arange(20) == 5))).all()
    assert_product(y[:2, :5], values_of(a)[:2], values_of(w)[:5])


@pytest.mark.parametrize("rows", [3, 20])
@pytest.mark.parametrize("sizes", [(1e-37, 1e30), (1e37, 1e-37), (1e-20, 1e-18), (1e20, 1e15), (1e-25, 1e37)])
@pytest.mark.cpu_only
def test_extreme_scales_of_integer_tokens(target, rows, sizes):
    a, w = (torch.randn(rows, 300).mul(sizes[0]).clamp(-3e38, 3e38), torch.randn(9, 300) * sizes[1])

    check(nybble.quantize(a, "mxint8"), nybble.quantize(w, "mxfp4"))


def test_a_scale_of_zero_makes_zeros_of_any_codes(target):
    q = nybble.quantize(torch.randn(20, 256), VARIANTS["fp4_block_f32"])
    q.scales.fill_(1)[:, 0] = 0

    check(q, q)


def test_the_largest_folded_integers_do_not_overflow(target):
    for doublings in (2, 3, 4):
        x = torch.full((16, 1024), 6.0)
        x[:, :32] /= 2**doublings
        for sign in (1, -1):
            check(nybble.quantize(x, "mxfp4"), nybble.quantize(sign * x, "mxfp4"))


@pytest.mark.parametrize("name", ["mxfp4", "mxfp8", "nvfp4_rows"])
@pytest.mark.cpu_only
def test_a_row_does_not_depend_on_the_rows_beside_it(target, name):
    x = torch.randn(80, 3000)
    w = nybble.quantize(torch.randn(48, 3000), VARIANTS[name])
    alone = nybble.linear(nybble.quantize(x, VARIANTS[name]), w)
    x[1, ::100] *= 1000  # too wide a spread for this panel's scales to be folded

    assert_same(nybble.linear(nybble.quantize(x, VARIANTS[name]), w)[2:], alone[2:])


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, "fp8_row", "mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("shape", [(300, 500, 1100), (2200, 20, 130), (3, 900, 700), (37, 300, 700)])
@pytest.mark.cpu_only
def test_threads_change_no_bit(target, kind, shape):
    a, w = operand(kind, shape[0], shape[2]), operand(kind, shape[1], shape[2])
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results.append(nybble.linear(a, w, out_dtype=torch.float32))

    assert_product(results[0], values_of(a), values_of(w))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("name", nybble.SCHEMES)
@pytest.mark.parametrize(
    "sizes", [(1e-37, 1e30), (1e-40, 1e35), (1e30, 1e-30), (1e-20, 1e-18), (1e18, 1e17), (0, 1e30)]
)
@pytest.mark.cpu_only
def test_extreme_scales_are_not_flushed(target, name, sizes):
    a, w = (nybble.quantize(torch.randn(9, 70) * size, name) for size in sizes)

    check(a, w)
    check(w, a)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "fp8_block"])
def test_blocks_of_zeros(target, name):
    x = torch.randn(40, 300)
    x[:20, 32:160] = x[30:] = 0

    check(nybble.quantize(x, name), nybble.quantize(x, name))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_plain_operand_is_not_rounded_to_bfloat16(target, dtype, name):
    x = (1 + torch.rand(5, 32)).to(dtype)
    identity = nybble.quantize(torch.eye(32), nybble.scheme(name, rule="pow2" if name == "fp8" else "up"))

    assert_same(nybble.linear(x, identity), x)


@pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_non_finite_operand_reaches_the_result(target, scheme, poison):
    x = torch.randn(20, 200)
    x[3, 150] = poison
    bad, zeros = nybble.quantize(x, scheme), nybble.quantize(torch.zeros(7, 200), scheme)

    assert nybble.linear(bad, zeros)[3].isnan().all()
    assert nybble.linear(torch.ones(7, 200).bfloat16(), bad)[:, 3].isnan().all()


@pytest.mark.parametrize("kind", [torch.bfloat16, "mxfp4", "fp8_block2d", "nvfp4_2d"])
@pytest.mark.parametrize("leading", [(), (2, 5), (3, 1, 20)])
def test_leading_dimensions_and_the_type_of_a_are_kept(kind, leading):
    x = torch.randn(*leading, 70).bfloat16()
    a = x if kind == torch.bfloat16 else nybble.quantize(x, kind)
    w = nybble.quantize(torch.randn(9, 70), "mxfp8")

    y = nybble.linear(a, w)

    assert y.dtype == torch.bfloat16
    assert_product(y, values_of(a), w.dequantize())


def test_a_spare_nibble_is_never_read(target):
    q = nybble.quantize(torch.randn(4, 33), "mxfp4")
    expected = nybble.linear(q, q)
    q.data[:, -1] |= 0x70

    assert_same(nybble.linear(q, q), expected)
