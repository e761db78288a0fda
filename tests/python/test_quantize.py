import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DTYPES, VARIANTS, assert_same, assert_same_quantized, codes_of, threads

import nybble

every_variant = pytest.mark.parametrize("scheme", VARIANTS.values(), ids=VARIANTS)
sides = st.one_of(st.integers(1, 70), st.sampled_from([128, 129, 255, 300, 1100]))


def spread_out(*shape, dtype=torch.float32):
    """Normal values whose size differs by row and by column, so that a misplaced scale shows."""
    return (torch.randn(shape) * torch.randn(*shape[:-1], 1).exp() * torch.randn(shape[-1]).exp()).to(dtype)


@settings(max_examples=150)
@given(
    scheme=st.sampled_from([scheme for scheme in VARIANTS.values() if reference.covers(scheme)]),
    rows=sides,
    cols=sides,
    dtype=st.sampled_from(DTYPES),
    seed=st.integers(0, 1000),
)
def test_both_copies_match_the_numpy_reference(target, scheme, rows, cols, dtype, seed):
    torch.manual_seed(seed)
    x = spread_out(rows, cols, dtype=dtype)

    by_rows, by_columns = nybble.quantize_both(x, scheme)

    for q, source in ((by_rows, x), (nybble.quantize(x, scheme), x), (by_columns.T, x.T)):
        codes, scales, values = reference.quantize(source.float().cpu().numpy(), scheme)
        assert_same(codes_of(q), codes)
        assert_same(q.scales, scales)
        assert_same(q.dequantize(), values)
        assert_same(q.dequantize(dtype), torch.from_numpy(values).to(dtype))
    assert_same(by_columns.dequantize(), by_columns.T.dequantize().T)


@pytest.mark.parametrize("name", nybble.SCHEMES)
@pytest.mark.parametrize("shape", [(2, 70001), (9001, 3)])
def test_rows_and_columns_longer_than_a_tile(name, shape):
    x = spread_out(*shape)

    for q, source in ((nybble.quantize(x, name), x), (nybble.quantize(x, name, axis="column").T, x.T)):
        assert_same(q.dequantize(), reference.quantize(source.cpu().numpy(), q.scheme)[2])


@every_variant
@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.cpu_only
def test_neither_target_nor_threads_change_a_bit(scheme, rounding):
    scheme = scheme.replace(rounding=rounding if scheme.four_over_six == "off" else "nearest")
    x = spread_out(301, 1130, dtype=torch.bfloat16)
    x[5] *= 1e-38
    expected = nybble.quantize_both(x, scheme, seed=7)

    try:
        for name in nybble.cpu.targets():
            nybble.cpu.set_target(name)
            for count in (1, 2, 5):
                with threads(count):
                    for actual, wanted in zip(nybble.quantize_both(x, scheme, seed=7), expected, strict=True):
                        assert_same_quantized(actual, wanted)
                        assert torch.equal(actual.dequantize(), wanted.dequantize())
    finally:
        nybble.cpu.set_target(nybble.cpu.targets()[0])


@every_variant
@pytest.mark.parametrize("dtype", DTYPES)
def test_strides_change_nothing(target, scheme, dtype):
    base = spread_out(3, 70, 90, dtype=dtype)
    views = [
        base[0].T,
        base[0, :, ::2],
        base.flatten()[1 : 1 + 32 * 64].view(32, 64),
        base[0, :1].expand(20, 90),
        base[0, :, :1].expand(70, 33),
        base.transpose(0, 1),
        base.mT,
        base[:, :50],
        torch._neg_view(base[0]),
    ]
    for view in views:
        pairs = nybble.quantize_both(view, scheme), nybble.quantize_both(view.resolve_neg().contiguous(), scheme)
        for actual, expected in zip(*pairs, strict=True):
            assert_same_quantized(actual, expected)


@every_variant
@pytest.mark.parametrize("axis", ["row", "column"])
def test_a_stack_is_quantized_matrix_by_matrix(scheme, axis):
    x = spread_out(3, 21, 40).clamp(-4, 4)
    x[:, :16, :16] = 0
    x[:, 0, 0] = 1000  # every matrix has the tensor's amax, also after a Hadamard transform

    q = nybble.quantize(x, scheme, axis=axis)

    assert_same(q.dequantize(), torch.stack([nybble.quantize(m, scheme, axis=axis).dequantize() for m in x]))
    assert_same(q.T.dequantize(), q.dequantize().mT)


@every_variant
@pytest.mark.parametrize("shape", [(0, 32), (5, 0), (0, 0), (0, 4, 32), (2, 0, 32)])
def test_empty_tensors(scheme, shape):
    for q in nybble.quantize_both(torch.empty(shape), scheme):
        assert q.dequantize().shape == shape
        assert q.T.dequantize().mT.shape == shape


@every_variant
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_input_never_comes_out_finite(target, scheme, poison, dtype):
    x = torch.ones(3, 40, dtype=dtype)  # 40 leaves a ragged last block
    x[1, 39] = poison

    for q in nybble.quantize_both(x, scheme):
        assert q.dequantize()[1, 39].isnan()
        assert q.dequantize(dtype)[1, 39].isnan()
    assert_same(nybble.amax(x), torch.tensor(abs(poison)))


@pytest.mark.parametrize("name", nybble.SCHEMES)
@pytest.mark.parametrize("fill", [None, 0.0, 1e-37])
def test_zero_and_tiny_input_stay_finite_and_small(target, name, fill):
    x = torch.randn(4, 32) if fill is None else torch.full((4, 32), fill)
    if fill is None:
        x[0], x[1] = 0, 1e-37

    restored = nybble.quantize(x, name).dequantize()

    assert restored.isfinite().all()
    assert (restored[:2].abs() <= 2 * x[:2]).all()


def test_nvfp4_restores_values_near_the_top_of_float32():
    x = torch.tensor([[3e38, -1.5e38, 0.0]])

    torch.testing.assert_close(nybble.quantize(x, "nvfp4").dequantize(), x)


def test_extreme_scale_codes_decode_exactly(target):
    ones = nybble.encode(torch.ones(1, 160), "e4m3")
    scales = torch.tensor([[0, 127, 134, 254, 255]], dtype=torch.uint8)

    restored = nybble.QuantizedTensor.from_parts(ones, scales, "mxfp8", (1, 160)).dequantize()

    assert_same(restored[0], torch.tensor([2.0**-127, 1, 128, 2.0**127, math.nan]).repeat_interleave(32))


def test_a_zero_block_of_nvfp4_has_a_finite_scale():
    w = 0.01 + 0.001 * torch.randn(16, 32)
    w[3, 16:] = 0

    q = nybble.quantize(w, "nvfp4")

    assert ((q.scales & 0x7F) != 0x7F).all()
    assert (q.dequantize()[3, 16:] == 0).all()


@pytest.mark.parametrize("axis", ["row", "column"])
def test_stochastic_rounding_is_unbiased_and_follows_the_generator(target, axis):
    x = torch.full((4096, 16), 2.25)
    x[:, 0] = 6
    scheme = nybble.scheme("nvfp4", rounding="stochastic")

    def draw():
        if axis == "row":
            return nybble.quantize(x, scheme).dequantize()[:, 1:]
        return nybble.quantize(x.T, scheme, axis=axis).dequantize()[1:]

    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)

    assert first.round().unique().tolist() == [2, 3]
    assert abs(first.mean() - 2.25) < 0.01
    assert not torch.equal(first, second)
    assert torch.equal(draw(), first)


@pytest.mark.parametrize("axis", ["row", "column"])
def test_a_ragged_hadamard_run_is_padded_and_undone(target, axis):
    x = torch.randn(37, 21)

    q = nybble.quantize(x, nybble.scheme("mxfp8", hadamard=True), axis=axis)

    assert q.data.shape == ((37, 32) if axis == "row" else (48, 21))
    assert (q.dequantize() - x).norm() < 0.04 * x.norm()


@pytest.mark.parametrize("form", ["multiplier", "divisor", "amax"])
def test_a_global_scale_keeps_its_form_and_may_cover_a_run_of_rows(form):
    q = nybble.quantize(torch.randn(6, 32), "nvfp4")
    stored = torch.tensor([0.3, 7.0, 11.0])
    per_row = stored.repeat_interleave(2)[:, None]
    scales = nybble.decode(q.scales, "e4m3")
    factors = {"multiplier": scales * per_row, "divisor": scales / per_row, "amax": scales * per_row * (1 / 2688)}[form]

    rebuilt = nybble.QuantizedTensor.from_parts(q.data, q.scales, "nvfp4", q.shape, stored, global_form=form)

    expected = nybble.decode(codes_of(q).contiguous(), "e2m1") * factors.repeat_interleave(16, 1)
    assert_same(rebuilt.dequantize(), expected)
    assert_same(rebuilt.T.dequantize(), expected.T)
    torch.testing.assert_close(nybble.linear(torch.eye(32).bfloat16(), rebuilt, out_dtype="float32"), expected.T)
    torch.testing.assert_close(rebuilt.global_scale.repeat_interleave(2)[:, None] * scales, factors)


@pytest.mark.parametrize("name", nybble.SCHEMES)
def test_parts_rebuild_the_tensor(name):
    q = nybble.quantize(torch.randn(5, 33), name)
    global_scale = None if q.global_scale is None else q.global_scale.item()

    rebuilt = nybble.QuantizedTensor.from_parts(q.data, q.scales, name.upper(), q.shape, global_scale)

    torch.testing.assert_close(rebuilt.dequantize(), q.dequantize(), rtol=3e-7, atol=0)
    assert_same_quantized(pickle.loads(pickle.dumps(q)), q)
    assert q.nbytes == q.data.nbytes + q.scales.nbytes + (0 if global_scale is None else 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.cpu_only
def test_numpy_in_gives_numpy_out(dtype):
    x = torch.randn(9, 50).numpy().astype(dtype)[::-1]
    x.flags.writeable = False

    q = nybble.quantize(x, "nvfp4")

    assert isinstance(q.data, np.ndarray)
    assert_same_quantized(q, nybble.quantize(torch.from_numpy(x.astype(np.float32)), "nvfp4"))
    assert q.dequantize(dtype).dtype == nybble.linear(q, x).dtype == dtype


def test_chips_choose_the_formats():
    amd = nybble.scheme("nvfp4").on("gfx942")

    assert nybble.scheme("fp8", format="e5m2").on("gfx942").format == "e5m2fnuz"
    assert nybble.decode(nybble.quantize(torch.ones(16), amd).scales, amd.scale_format).item() == 240
    for name in nybble.SCHEMES:
        scheme = nybble.scheme(name)
        assert scheme.on("gfx950") == scheme.on("sm_90") == scheme.on("gfx942").on("sm_100") == scheme


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    row = torch.randn(40000, dtype=torch.bfloat16)

    q = nybble.quantize(row.expand(54000, -1), "mxfp8")

    assert_same(q.data[-1], nybble.quantize(row, "mxfp8").data)
    assert nybble.linear(row[None], q).unique().numel() == 1


@pytest.mark.parametrize("axis", ["row", "column"])
@pytest.mark.parametrize("place", [(0, 0), (16, 112), (160, 192)])
def test_the_amax_after_a_hadamard_transform_can_come_from_small_values(target, axis, place):
    signs = torch.tensor([1.0 if sign == "+" else -1.0 for sign in "+++-+------+-+--"])
    x = torch.zeros(177, 209, dtype=torch.bfloat16)
    x[::16, ::16] = 15.9  # each transforms to 16 values of just under 4
    x[place[0], place[1] : place[1] + 16] = signs  # these transform to a single 4

    q = nybble.quantize(x if axis == "row" else x.T.contiguous(), nybble.scheme("nvfp4", hadamard=True), axis=axis)

    assert q.stored_global.item() == 4


def test_a_scheme_prints_as_the_nearest_name_and_what_differs():
    assert [str(nybble.scheme(name)) for name in nybble.SCHEMES] == list(nybble.SCHEMES)
    assert str(nybble.scheme("nvfp4", hadamard=True)) == "nvfp4 with hadamard=True"


@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_torch_saves_it_on_any_device(tmp_path, scheme):
    q = nybble.quantize(torch.randn(4, 32), scheme)

    torch.save(q, tmp_path / "q.pt")

    assert torch.equal(torch.load(tmp_path / "q.pt", weights_only=False).dequantize(), q.dequantize())
