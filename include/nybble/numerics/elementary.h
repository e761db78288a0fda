// Elementary functions of one float, with the same bits on every device: they are built from the operations that IEEE
// 754 specifies exactly. Each keeps a NaN and takes its limit at an infinity. None branches, so loops vectorise.
#pragma once

#include "nybble/numerics/codec.h"
#include "nybble/numerics/trigonometry.h"

#if defined(__CUDACC__)
#define NYBBLE_ELEMENTARY __host__ __device__ __forceinline__
#define NYBBLE_EXACT(function) ::function
#elif defined(__HIP__)
#define NYBBLE_ELEMENTARY __attribute__((host, device, always_inline)) inline
#define NYBBLE_EXACT(function) __builtin_##function
#else
#define NYBBLE_ELEMENTARY __attribute__((always_inline)) inline
#define NYBBLE_EXACT(function) __builtin_##function
#endif

namespace nybble::elementary {

using numerics::from_bits;
using numerics::to_bits;
using numerics::u32;

NYBBLE_ELEMENTARY float fma(float a, float b, float c) { return NYBBLE_EXACT(fmaf)(a, b, c); }
NYBBLE_ELEMENTARY float sqrt(float x) { return NYBBLE_EXACT(sqrtf)(x); }
NYBBLE_ELEMENTARY float floor(float x) { return NYBBLE_EXACT(floorf)(x); }
NYBBLE_ELEMENTARY float ceil(float x) { return NYBBLE_EXACT(ceilf)(x); }
NYBBLE_ELEMENTARY float trunc(float x) { return NYBBLE_EXACT(truncf)(x); }
NYBBLE_ELEMENTARY float rint(float x) { return NYBBLE_EXACT(rintf)(x); }
NYBBLE_ELEMENTARY float abs(float x) { return NYBBLE_EXACT(fabsf)(x); }
NYBBLE_ELEMENTARY float copysign(float x, float sign) { return NYBBLE_EXACT(copysignf)(x, sign); }

/// Both give `a` for a tie, and NaN if either is.
NYBBLE_ELEMENTARY float maximum(float a, float b) { return b != b ? b : numerics::larger(a, b); }
NYBBLE_ELEMENTARY float minimum(float a, float b) { return b != b ? b : numerics::smaller(a, b); }

namespace detail {

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kLn2 = 0.693147182F;
inline constexpr float kLn2Rest = -1.90465421e-9F;  // what `kLn2` lacks
inline constexpr float kRounder = 0x1.8p23F;        // adding it leaves the nearest integer in the low bits
inline constexpr float kInfinity = from_bits(numerics::kInfBits);
inline constexpr float kNan = from_bits(numerics::kNanBits);

/// The highest power comes first. All coefficients here are minimax fits.
template <class... Rest>
NYBBLE_ELEMENTARY float polynomial(float x, float highest, Rest... rest) {
  ((highest = fma(highest, x, rest)), ...);
  return highest;
}

/// (1 + `excess`) 2^n.
struct Power {
  float excess;
  float rounded;  ///< n + kRounder

  /// Scales in two steps, so that the result can be subnormal or infinite.
  [[nodiscard]] NYBBLE_ELEMENTARY float value() const {
    const u32 half = to_bits(rounded) << 22 & 0xFF800000U;
    return (excess + 1) * from_bits(to_bits(1) + half) * from_bits(to_bits(1) + (to_bits(rounded) << 23) - half);
  }
};

/// e^r - 1, for |r| up to ln(2) / 2.
NYBBLE_ELEMENTARY float small_expm1(float r) {
  return fma(r * r, polynomial(r, 0.00138825178F, 0.00836653821F, 0.0416672006F, 0.166665435F, 0.49999997F), r);
}

NYBBLE_ELEMENTARY Power power_of_e(float x) {
  const float rounded = fma(x, kLog2E, kRounder);
  const float n = rounded - kRounder;
  return {small_expm1(fma(n, -kLn2Rest, fma(n, -kLn2, x))), rounded};
}

/// 1 - erf(x) for x of 0 or more, to within 2^-22.
NYBBLE_ELEMENTARY float erf_tail(float x) {
  const float exponent = x * polynomial(x, -4.53585926e-05F, 0.000445507583F, -0.00148944138F, -0.000774629996F,
                                        0.028253682F, -0.148481622F, -0.918416381F, -1.62790859F);
  const float rounded = exponent + kRounder;
  const float mantissa = polynomial(exponent - (rounded - kRounder), 0.00132647261F, 0.00967151299F, 0.0555073358F,
                                    0.240222424F, 0.693147004F, 1.0F);
  return x >= 4 ? 0 : mantissa * from_bits(to_bits(1) + (to_bits(rounded) << 23));
}

/// `x` as m 2^exponent, with m from sqrt(1/2) to sqrt(2).
struct Logarithm {
  float of_mantissa;
  float exponent;

  NYBBLE_ELEMENTARY explicit Logarithm(float x) {
    const bool subnormal = x < 0x1p-126F;
    const u32 bits = to_bits(subnormal ? x * 0x1p23F : x);
    const int shift = static_cast<int>(bits - to_bits(0.70710677F)) >> 23;
    const float f = from_bits(bits - (static_cast<u32>(shift) << 23)) - 1;
    const float series = polynomial(f, -0.0762247965F, 0.129050463F, -0.132430002F, 0.141817212F, -0.166090682F,
                                    0.200019792F, -0.250015825F, 0.333333254F, -0.499999881F);
    const float edge = x == 0 ? -kInfinity : (x < 0 ? kNan : x);
    of_mantissa = to_bits(x) - 1 < numerics::kInfBits - 1 ? fma(f * f, series, f) : edge;
    exponent = static_cast<float>(shift) - (subnormal ? 23.0F : 0.0F);
  }
};

}  // namespace detail

// From here to `erf`, each is within 3 ulps.

NYBBLE_ELEMENTARY float exp(float x) { return detail::power_of_e(minimum(maximum(x, -104), 89)).value(); }

NYBBLE_ELEMENTARY float exp2(float x) {
  x = minimum(maximum(x, -151), 129);
  const float rounded = x + detail::kRounder;
  return detail::Power{detail::small_expm1((x - (rounded - detail::kRounder)) * detail::kLn2), rounded}.value();
}

NYBBLE_ELEMENTARY float expm1(float x) {
  const detail::Power power = detail::power_of_e(minimum(maximum(x, -20), 89));
  const float half_scale = from_bits(to_bits(0.5F) + (to_bits(power.rounded) << 23));  // 2^128 would overflow
  return abs(x) < 0x1p-25F ? x : 2 * fma(half_scale, power.excess, half_scale - 0.5F);
}

NYBBLE_ELEMENTARY float log(float x) {
  const detail::Logarithm parts(x);
  return fma(parts.exponent, detail::kLn2, fma(parts.exponent, detail::kLn2Rest, parts.of_mantissa));
}

NYBBLE_ELEMENTARY float log2(float x) {
  const detail::Logarithm parts(x);
  return fma(parts.of_mantissa, detail::kLog2E, parts.exponent);
}

NYBBLE_ELEMENTARY float log1p(float x) {
  const float sum = 1 + x;
  const float lost = (x - (sum - 1)) / sum;
  return copysign(log(sum) + (lost == lost ? lost : 0), x);
}

NYBBLE_ELEMENTARY float tanh(float x) {
  const detail::Power power = detail::power_of_e(2 * minimum(abs(x), 10));
  const float scale = from_bits(to_bits(1) + (to_bits(power.rounded) << 23));
  const float grown = fma(scale, power.excess, scale - 1);
  return copysign(grown / (grown + 2), x);
}

/// Results below 2^-126 may be 0.
NYBBLE_ELEMENTARY float sigmoid(float x) {
  // Past these bounds the sum is 1 or Inf anyway, so one step scales the power.
  const detail::Power power = detail::power_of_e(minimum(maximum(-x, -20), 89));
  const float scale = from_bits(to_bits(1) + (to_bits(power.rounded) << 23));
  return 1 / fma(scale, power.excess + 1, 1);
}

NYBBLE_ELEMENTARY float erf(float x) {
  const float near = detail::polynomial(x * x, 7.88912221e-05F, -0.000802084222F, 0.00518953567F, -0.0268544443F,
                                        0.112836003F, -0.37612626F, 0.128379166F);
  return abs(x) < 1 ? fma(x, near, x) : copysign(1 - detail::erf_tail(abs(x)), x);
}

/// The normal distribution function, to within 2^-23.
NYBBLE_ELEMENTARY float normal_cdf(float x) {
  const float tail = 0.5F * detail::erf_tail(abs(x) * 0.707106769F);
  return x > 0 ? 1 - tail : tail;
}

/// See `numerics::sine_cosine`.
NYBBLE_ELEMENTARY float sin(float x) { return numerics::sine_cosine(x).sine; }
NYBBLE_ELEMENTARY float cos(float x) { return numerics::sine_cosine(x).cosine; }

/// Within 3 + 2 |y log2(x)| ulps, with the special cases of C's `pow`, except that a NaN always gives NaN.
NYBBLE_ELEMENTARY float pow(float x, float y) {
  const float logarithm = log2(abs(x));
  const float product = y * logarithm;
  const bool is_zero_times_infinity = (product != product) & (x == x) & (y == y);
  const float magnitude = exp2(is_zero_times_infinity ? 0 : product);
  const bool is_whole = rint(y) == y;
  const bool is_odd = is_whole & (rint(0.5F * y) != 0.5F * y);
  const bool is_complex = !is_whole & (x < 0) & (x > -detail::kInfinity);
  return is_complex ? detail::kNan : copysign(magnitude, is_odd ? x : 1);
}

NYBBLE_ELEMENTARY float round_to_bfloat16(float x) { return numerics::from_bfloat16(numerics::to_bfloat16(x)); }

NYBBLE_ELEMENTARY float round_to_float16(float x) {
  return numerics::decode(numerics::float16_spec(), numerics::encode(numerics::float16_spec(), x, false));
}

/// The value of the code that `encode` gives. Where it would refuse an Inf or a NaN, this gives NaN.
template <Format kFormat>
NYBBLE_ELEMENTARY float round_to(float x) {
  constexpr numerics::FormatSpec f = numerics::spec(kFormat);
  if constexpr (kFormat == Format::kE8M0) {
    return numerics::decode_e8m0(numerics::encode_e8m0(x, ExponentRounding::kUp));
  } else if constexpr (f.has_nan()) {
    return numerics::decode(f, numerics::encode(f, x, true));
  } else {
    const u32 code = kFormat == Format::kE4M3B15 ? numerics::saturate_e4m3b15(x) : numerics::saturate(f, x);
    return numerics::is_finite(x) ? numerics::decode(f, code) : detail::kNan;
  }
}

}  // namespace nybble::elementary

#undef NYBBLE_EXACT
