"""The quantizer written again, slowly, in NumPy on ml_dtypes' casts. It shares nothing with the C++."""

import ml_dtypes
import numpy as np

F = np.float32
FMAX = np.finfo(F).max
TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
ELEMENTS = (*TYPES, "int8")
"""OCP MX's int8 is a two's complement integer over 64. Encoding leaves out -128."""


def largest(format):
    return F(127 / 64 if format == "int8" else ml_dtypes.finfo(TYPES[format]).max)


def mantissa_bits(format):
    return 6 if format == "int8" else ml_dtypes.finfo(TYPES[format]).nmant


def every_code(format):
    return np.arange(2 ** ml_dtypes.finfo(TYPES[format]).bits if format in TYPES else 256, dtype=np.uint8)


def has_nan(format):
    return format == "e8m0" or (format in TYPES and bool(np.isnan(decode(every_code(format), format)).any()))


def has_inf(format):
    return format in TYPES and bool(np.isinf(decode(every_code(format), format)).any())


def saturating_codes(x, format):
    x = np.clip(x, -largest(format), largest(format))
    return (np.rint(x * 64).astype(np.int8) if format == "int8" else x.astype(TYPES[format])).view(np.uint8)


def decode(codes, format):
    return codes.view(np.int8) / F(64) if format == "int8" else codes.view(TYPES[format]).astype(F)


def _float32_scales(amax, scheme):
    multiplier = np.where(amax == 0, F(1), np.minimum(largest(scheme.format) / amax, FMAX))
    if scheme.rule == "pow2":
        multiplier = np.ldexp(F(0.5), np.frexp(multiplier)[1])
    return multiplier, 1 / multiplier, 1 / multiplier


def _mx_scales(amax, scheme):
    if scheme.rule == "up":
        exponent = np.ceil(np.log2((amax * (1 / largest(scheme.format))).astype(np.float64)))
    else:
        fraction, power = np.frexp(amax.astype(np.float64))
        rounds_up = (scheme.rule == "even") & (fraction >= 1 - 2.0 ** -(mantissa_bits(scheme.format) + 2))
        exponent = np.where(amax == 0, -np.inf, power - 1 + rounds_up - np.floor(np.log2(largest(scheme.format))))
    exponent = np.clip(exponent, -127, 127)
    return (2.0**-exponent).astype(F), (exponent + 127).astype(np.uint8), (2.0**exponent).astype(F)


def _nvfp4_scales(amax, global_amax, scheme):
    span = largest(scheme.scale_format) * 6
    gain = np.where(global_amax == 0, F(1), np.minimum(span / global_amax, FMAX))
    codes = saturating_codes(amax * (gain * (1 / F(6))), scheme.scale_format)
    scale = decode(codes, scheme.scale_format)
    return np.minimum(1 / (scale * (1 / gain)), FMAX), codes, scale * global_amax * (1 / span)


def covers(scheme):
    simple = scheme.four_over_six == "off" and not scheme.hadamard and scheme.rounding == "nearest"
    return simple and scheme.format in ELEMENTS and scheme.rule != "nvfp4_torchao"


@np.errstate(divide="ignore", over="ignore", invalid="ignore")
def quantize(x, scheme):
    """The codes, scales and restored values of a float32 matrix."""
    rows, cols = x.shape
    height, width = {"tensor": (rows, cols), "row": (1, cols)}.get(scheme.block, scheme.block)
    padded = np.pad(np.abs(x), ((0, -rows % height), (0, -cols % width)))
    amax = padded.reshape(-1, height, padded.shape[1] // width, width).max((1, 3))
    if scheme.rule == "nvfp4":
        global_amax = amax.max(1 if scheme.global_scope == "row" else None, keepdims=True)
        multiplier, scales, factor = _nvfp4_scales(amax, global_amax, scheme)
    else:
        multiplier, scales, factor = (_mx_scales if scheme.scale_format == "e8m0" else _float32_scales)(amax, scheme)

    def spread(per_block):
        return per_block.repeat(height, 0).repeat(width, 1)[:rows, :cols]

    codes = saturating_codes(x * spread(multiplier), scheme.format)
    return codes, scales, decode(codes, scheme.format) * spread(factor)
