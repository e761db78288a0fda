// Float32 to a narrow code and back. These are the definitions: every vector kernel must give their bits.
#pragma once

#include "nybble/numerics/format.h"

namespace nybble {

/// How a float32 becomes a power of two.
enum class ExponentRounding : numerics::u8 { kUp, kDown, kNearest };

namespace numerics {

/// The unsigned code nearest to a finite magnitude, ties to even, as if the exponent had no upper limit.
/// Adding an anchor from the magnitude's own binade makes the float adder do the rounding, for subnormals too, and
/// leaves the count of steps in the low bits, on top of the exponent that the anchor carries there.
NYBBLE_INLINE u32 round_magnitude(const FormatSpec& f, u32 bits) {
  const u32 exponent = larger(bits >> 23, f.min_exponent_field());
  const float anchor = from_bits(exponent * ((1U << 23) + (1U << f.mantissa_bits)));
  const float sum = from_bits(bits) * power_of_two(f.mantissa_bits - 23) + anchor;
  return (to_bits(sum) & kMantissaMask) - (f.min_exponent_field() << f.mantissa_bits);
}

/// The unsigned code below or above a magnitude of at most `f.max`, chosen by 8 random bits.
NYBBLE_INLINE u32 round_magnitude_stochastically(const FormatSpec& f, u32 bits, u32 random) {
  const u32 exponent = larger(bits >> 23, f.min_exponent_field());
  const float steps_per_unit = from_bits((254U + static_cast<u32>(f.mantissa_bits) - exponent) << 23);
  const float steps = from_bits(bits) * steps_per_unit + static_cast<float>(static_cast<int>(random)) * 0x1p-8F;
  return static_cast<u32>(static_cast<int>(steps)) + ((exponent - f.min_exponent_field()) << f.mantissa_bits);
}

/// The magnitude of `x`, with everything past the format's range, Inf and NaN included, at its largest value.
NYBBLE_INLINE u32 saturated_bits(const FormatSpec& f, float x) { return smaller(magnitude_bits(x), to_bits(f.max)); }

NYBBLE_INLINE u32 with_sign_of(const FormatSpec& f, u32 code, float x) {
  const u32 sign = (to_bits(x) >> 31) * f.sign_bit();
  const u32 sign_of_zero = f.specials == Specials::kNegativeZeroIsNan ? 0 : ~0U;
  const u32 negated = (0 - code) & (2 * f.sign_bit() - 1);
  return f.is_integer() && sign != 0 ? negated : code | (code == 0 ? sign & sign_of_zero : sign);
}

/// The saturating cast of every quantizer. It hides Inf and NaN, which the scale must carry instead.
NYBBLE_INLINE u32 saturate(const FormatSpec& f, float x) {
  return with_sign_of(f, round_magnitude(f, saturated_bits(f, x)), x);
}

NYBBLE_INLINE u32 saturate_stochastically(const FormatSpec& f, float x, u32 random) {
  return with_sign_of(f, round_magnitude_stochastically(f, saturated_bits(f, x), random), x);
}

/// MSCCL++ rounds E4M3B15 twice: to float16, and then with ties away from zero.
NYBBLE_INLINE u32 saturate_e4m3b15(float x) {
  const FormatSpec f = spec(Format::kE4M3B15);
  return with_sign_of(f, (round_magnitude(float16_spec(), saturated_bits(f, x)) + 0x40U) >> 7, x);
}

/// The cast for a format that has a NaN: Inf becomes Inf or else NaN, and so does overflow unless `saturating`.
NYBBLE_INLINE u32 encode(const FormatSpec& f, float x, bool saturating) {
  const u32 max_code = round_magnitude(f, to_bits(f.max));
  const u32 code = round_magnitude(f, smaller(magnitude_bits(x), to_bits(saturating ? f.max : 2 * f.max)));
  const u32 infinity = f.specials == Specials::kIeee ? f.infinity_code() : f.nan_code();
  const u32 finite = code > max_code ? infinity : code;
  return with_sign_of(f, is_finite(x) ? finite : (is_nan(x) ? f.nan_code() : infinity), x);
}

/// The value of an unsigned code that is neither Inf nor NaN.
NYBBLE_INLINE float decode_finite(const FormatSpec& f, u32 code) {
  const float normal = from_bits((code << (23 - f.mantissa_bits)) + ((f.min_exponent_field() - 1) << 23));
  // With a zero exponent field the implied leading 1 has to go, and only then is the second value the smaller.
  return smaller(normal, 2 * normal - from_bits(f.min_exponent_field() << 23));
}

NYBBLE_INLINE float decode(const FormatSpec& f, u32 code) {
  const u32 low_bits = code & (f.sign_bit() - 1);
  const u32 unsigned_code = f.is_integer() && low_bits != code ? f.sign_bit() - low_bits : low_bits;
  const u32 finite = to_bits(decode_finite(f, unsigned_code));
  const u32 lone_nan = f.specials == Specials::kNegativeZeroIsNan ? f.nan_code() : ~0U;
  const u32 special = unsigned_code == f.infinity_code() ? kInfBits : kNanBits;
  const u32 bits = code == lone_nan ? kNanBits : (unsigned_code >= f.first_special_code() ? special : finite);
  return from_bits(bits | ((code & f.sign_bit()) != 0 ? kSignBit : 0));
}

inline constexpr u32 kE8M0Nan = 0xFF;

/// `kUp` and `kDown` are CUDA's and ignore the sign. `kNearest` is ml_dtypes', and gives NaN for zero and below.
NYBBLE_INLINE u32 encode_e8m0(float x, ExponentRounding rounding, bool saturating = true) {
  const u32 bits = magnitude_bits(x);
  const u32 carry = rounding == ExponentRounding::kUp ? kMantissaMask : 0x400000U;
  const u32 rounded = bits <= kMantissaMask ? (bits > 0x400000U ? 1U : 0U) : (bits + carry) >> 23;
  const u32 code = rounding == ExponentRounding::kDown ? bits >> 23 : rounded;
  const u32 capped = smaller(code, saturating ? kE8M0Nan - 1 : kE8M0Nan);
  const u32 not_positive = rounding == ExponentRounding::kNearest ? kE8M0Nan : capped;
  return is_finite(x) ? (static_cast<int>(to_bits(x)) > 0 ? capped : not_positive) : kE8M0Nan;
}

/// Code 0 is 2^-127, a float32 subnormal.
NYBBLE_INLINE float decode_e8m0(u32 code) {
  return from_bits(code == kE8M0Nan ? kNanBits : larger(code << 23, 0x400000U));
}

NYBBLE_INLINE float decode(Format format, u32 code) {
  return format == Format::kE8M0 ? decode_e8m0(code) : decode(spec(format), code);
}

}  // namespace numerics
}  // namespace nybble
