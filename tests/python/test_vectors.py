"""Codes and scales against the outputs of Transformer Engine, torchao, ml_dtypes, CUDA and MSCCL++."""

import pytest
import torch
from support import assert_same, codes_of
from vectors import cases

import nybble

pytestmark = pytest.mark.usefixtures("target")


def assert_same_codes(actual, expected, format):
    assert_same(nybble.decode(actual.contiguous(), format), nybble.decode(expected, format))


def block_of(case):
    block = case.keys["block"]
    return tuple(map(int, block.split("x"))) if "x" in block else block


def check_both_directions(case, scheme, x, columnwise=None):
    """The column-wise results must come from each of the three ways to ask for them."""
    columnwise = columnwise or scheme
    results = [("", nybble.quantize(x, scheme))]
    if "codes_t" in case.results:
        by_rows, by_columns = nybble.quantize_both(x, scheme, columnwise)
        others = [by_columns.T, nybble.quantize(x, columnwise, axis="column").T, nybble.quantize(x.T, columnwise)]
        results += [("", by_rows), *(("_t", q) for q in others)]
    for suffix, q in results:
        assert_same(codes_of(q), case.results["codes" + suffix], "codes" + suffix)
        scales = case.results["scales" + suffix]
        if scheme.scale_format != "float32":
            scales = scales[:: scheme.block[0]]  # the files repeat a tile's scale for each of its rows
        assert_same(q.scales, scales, "scales" + suffix)
    return results


@cases("decode.*", where=lambda case: case.format in nybble.FORMATS)
def test_decode(case):
    values = case.results["values"]
    assert_same(nybble.decode(torch.arange(len(values)).byte(), case.format), values)


@cases("encode.*", where=lambda case: case.format in nybble.FORMATS)
def test_encode(case):
    mode = case.keys["mode"]
    saturate = mode not in ("nosat", "nearest")
    options = {"saturate": saturate} | ({"rounding": mode} if case.format == "e8m0" else {})
    kept = case.input.isfinite() | (not saturate)  # upstream's saturating casts hide Inf

    codes = nybble.encode(case.input[kept], case.format, **options)

    assert_same_codes(codes, case.results["codes"][kept], case.format)


@cases("fp8_current.*", "fp8_rowwise.*", "fp8_block_*")
def test_float32_scales(case):
    scheme = nybble.Scheme(
        case.format,
        block_of(case),
        rule="pow2" if case.keys["pow2"] == "1" else "exact",
        amax_floor=float(case.keys["eps"]),
    )
    check_both_directions(case, scheme, case.input.bfloat16() if case.keys["input_dtype"] == "bf16" else case.input)


@cases("mx*")
def test_mx(case):
    check_both_directions(case, nybble.Scheme(case.format, block_of(case), "e8m0", case.keys["rule"]), case.input)


@cases("nvfp4*", where=lambda case: case.keys["rule"] == "te")
def test_nvfp4(case):
    scheme = nybble.scheme(
        "nvfp4",
        block=block_of(case),
        global_scope="row" if case.keys["row_scaled"] == "1" else "tensor",
        four_over_six=case.keys["four_over_six"],
    ).on("gfx942" if case.format_of("scale_format") == "e4m3fnuz" else "sm_100")
    if scheme.four_over_six != "off" and case.keys["scale_max"] == "448":
        scheme = scheme.replace(scale_max=448)

    results = check_both_directions(case, scheme, case.input, scheme.replace(hadamard=case.keys["rht"] == "1"))

    for suffix, q in results:
        assert_same(q.stored_global.flatten(), case.results["amax" + suffix].flatten())
    if "dequant" in case.results:
        assert_same(results[0][1].dequantize(), case.results["dequant"])


@cases("nvfp4_torchao.*")
def test_nvfp4_by_torchaos_rule(case):
    two_level = case.keys["two_level"] == "1"
    scheme = nybble.scheme("nvfp4", rule="nvfp4_torchao", global_scope="tensor" if two_level else "none")

    [(_, q)] = check_both_directions(case, scheme, case.input)

    if two_level:
        assert_same(q.global_scale.flatten(), case.results["tensor_scale"].flatten())
    else:
        assert q.global_scale is None


@cases("fp8_delayed.*")
def test_delayed(case):
    state = nybble.DelayedScale(torch.ones(1), torch.zeros(int(case.keys["history_len"])))
    for step, x in enumerate(case.input):
        expected = {name: values[step].flatten() for name, values in case.results.items()}
        assert_same(state.multiplier, expected["multiplier"])

        q = nybble.quantize(x, nybble.Scheme(case.format), delayed=state)
        state.update(case.format, algorithm=case.keys["algo"], margin=int(case.keys["margin"]))

        assert_same(q.data[x.isfinite()], expected["codes"][x.isfinite()])
        assert q.dequantize()[~x.isfinite()].isnan().all()
        assert_same(q.scales.flatten(), expected["scales"])
        if not x.isfinite().all():  # upstream keeps that amax, and its scale then freezes until it leaves the history
            assert state.history.isfinite().all()
            break
        assert_same(state.history, expected["history"])
        assert_same(state.multiplier, expected["next_multiplier"])
