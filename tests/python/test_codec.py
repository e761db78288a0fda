import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from reference import ELEMENTS, decode, every_code, has_inf, has_nan, saturating_codes
from support import assert_same

import nybble


@pytest.mark.parametrize("format", ELEMENTS)
@given(
    x=hnp.arrays(
        np.float32, hnp.array_shapes(min_dims=0, min_side=0), elements=st.floats(-(2.0**17), 2.0**17, width=32)
    )
)
@pytest.mark.cpu_only
def test_encode_and_decode_agree_with_ml_dtypes(format, x):
    codes = nybble.encode(x, format)

    assert_same(codes, np.asarray(saturating_codes(x, format)))
    assert_same(nybble.decode(codes, format), np.asarray(decode(codes, format)))


@pytest.mark.parametrize("format", ELEMENTS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.cpu_only
def test_every_16_bit_value_rounds_once_in_the_cast_and_in_the_quantizer(target, format, dtype):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    x = x[np.isfinite(x.astype(np.float32))]
    expected = saturating_codes(x.astype(np.float32), format)
    assert_same(nybble.encode(x, format), expected)

    if has_nan(format):
        unit = nybble.DelayedScale(np.ones(1, np.float32), np.zeros(1, np.float32))
        assert_same(nybble.quantize(x, nybble.Scheme(format), delayed=unit).data, expected)


@pytest.mark.parametrize("format", nybble.FORMATS)
def test_every_finite_code_survives_a_round_trip(target, format):
    codes = torch.tensor(every_code(format))
    values = nybble.decode(codes, format)
    produced = values.isfinite() & ((codes != 128) | (format != "int8"))

    assert_same(nybble.encode(values[produced], format), codes[produced])


def test_the_reference_has_every_format():
    assert {*ELEMENTS, "e4m3b15", "e8m0"} == set(nybble.FORMATS)  # those two have vectors


@pytest.mark.parametrize("format", ELEMENTS)
def test_every_code_has_the_value_of_the_reference(format):
    assert_same(nybble.decode(torch.tensor(every_code(format)), format), decode(every_code(format), format))


def test_int8_codes_are_twos_complement_and_symmetric():
    q = nybble.quantize(torch.tensor([[-127.4, 127.0, -1.0, -0.4, 2.5, -3.5]]), "mxint8")

    assert q.data.view(torch.int8).tolist() == [[-127, 127, -1, 0, 2, -4]]
    assert q.scales.tolist() == [[127 + 6]]
    assert nybble.encode(torch.tensor([-2.0, -1e9]), "int8").view(torch.int8).tolist() == [-127, -127]
    with pytest.raises(ValueError, match="int8, with 6 mantissa bits"):
        nybble.scheme("nvfp4", format="int8")


@pytest.mark.parametrize("format", sorted(set(nybble.FORMATS) - {"e8m0", "e2m1"}))
def test_dequantize_decodes_every_code(target, format):
    codes = torch.tensor(every_code(format))

    q = nybble.QuantizedTensor.from_parts(codes, torch.ones(1, 1), nybble.Scheme(format), codes.shape)

    assert_same(q.dequantize(), nybble.decode(codes, format))


def test_ties_go_to_even_and_overflow_saturates():
    def round_trip(values, format):
        return nybble.decode(nybble.encode(torch.tensor(values), format), format)

    assert round_trip([0.25, 0.25000006, 0.75, 2.5, 5, 7], "e2m1").tolist() == [0, 0.5, 1, 2, 4, 6]
    assert_same(round_trip([500, -1e6, math.nan], "e4m3"), torch.tensor([448, -448, math.nan]))


@pytest.mark.parametrize("format", nybble.FORMATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf, -math.inf])
def test_encode_never_hides_a_non_finite_value(target, format, poison):
    x = torch.tensor([1.0, poison])
    if not has_nan(format):
        with pytest.raises(ValueError, match=f"{format} has neither"):
            nybble.encode(x, format)
    else:
        expected = torch.tensor([1.0, poison if has_inf(format) else math.nan])
        assert_same(nybble.decode(nybble.encode(x, format), format), expected)
