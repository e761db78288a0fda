// The narrow formats as C++ number types, with the same bits on the host and on every device.
#pragma once

#include "nybble/numerics/elementary.h"

namespace nybble {

/// Which neighbour a 16-bit type takes for a value that it cannot hold.
enum class Toward : numerics::u8 { kNearest, kZero, kNegative, kPositive };

namespace numerics {

struct BFloat16Codec {
  using Bits = u16;
  static NYBBLE_INLINE u32 encode(float x) { return to_bfloat16(x); }
  static NYBBLE_INLINE float decode(u16 bits) { return from_bfloat16(bits); }
};

struct Float16Codec {
  using Bits = u16;
  static NYBBLE_INLINE u32 encode(float x) { return numerics::encode(float16_spec(), x, false); }
  static NYBBLE_INLINE float decode(u16 bits) { return numerics::decode(float16_spec(), bits); }
};

/// The codes of `nybble::encode`. Where that refuses an Inf or a NaN, this saturates: a scale must carry it instead.
template <Format kCodes>
struct NarrowCodec {
  using Bits = u8;
  static constexpr Format kFormat = kCodes;

  static NYBBLE_INLINE u32 encode(float x) {
    if constexpr (kFormat == Format::kE8M0) {
      return encode_e8m0(x, ExponentRounding::kUp);
    } else if constexpr (kFormat == Format::kE4M3B15) {
      return saturate_e4m3b15(x);
    } else {
      return spec(kFormat).has_nan() ? numerics::encode(spec(kFormat), x, true) : saturate(spec(kFormat), x);
    }
  }
  static NYBBLE_INLINE float decode(u8 bits) { return numerics::decode(kFormat, bits); }
};

/// `x` as a float32 whose last bit is set if it is inexact, so that rounding it again is like rounding `x` once.
NYBBLE_INLINE float round_to_odd(double x) {
  const auto nearest = static_cast<float>(x);
  const bool is_beyond = x < 0 ? nearest < x : nearest > x;
  return from_bits((to_bits(nearest) - (is_beyond ? 1 : 0)) | (nearest != x ? 1 : 0));
}

}  // namespace numerics

/// A number in a narrow format. It converts to float exactly, so comparisons and mixed arithmetic are float's.
/// An operation on two of a kind widens them, computes in float32 and rounds once, to nearest even.
template <class Coding>
struct Scalar {
  using Codec = Coding;
  typename Codec::Bits bits;

  Scalar() = default;
  // NOLINTBEGIN(google-explicit-constructor): these behave as the built-in number types do.
  NYBBLE_INLINE Scalar(float x) : bits(static_cast<typename Codec::Bits>(Codec::encode(x))) {}
  template <class Other>
  NYBBLE_INLINE Scalar(Scalar<Other> x) : Scalar(static_cast<float>(x)) {}
  template <class Number>
    requires(!__is_class(Number) && requires(Number x) { static_cast<double>(x); })
  NYBBLE_INLINE Scalar(Number x) : Scalar(numerics::round_to_odd(static_cast<double>(x))) {}
  NYBBLE_INLINE operator float() const { return Codec::decode(bits); }
  // NOLINTEND(google-explicit-constructor)

  NYBBLE_INLINE Scalar(float x, Toward direction)
    requires(sizeof(typename Codec::Bits) == 2)
      : Scalar(x) {
    const float nearest = numerics::magnitude(*this);
    if (direction == (x < 0 ? Toward::kNegative : Toward::kPositive)) {
      bits += nearest < numerics::magnitude(x) ? 1 : 0;
    } else if (direction != Toward::kNearest) {
      bits -= nearest > numerics::magnitude(x) ? 1 : 0;
    }
  }

  static NYBBLE_INLINE Scalar from_bits(numerics::u32 bits) {
    return __builtin_bit_cast(Scalar, static_cast<typename Codec::Bits>(bits));
  }

  NYBBLE_INLINE Scalar operator+() const { return *this; }
  NYBBLE_INLINE Scalar operator-() const { return -static_cast<float>(*this); }
  NYBBLE_INLINE Scalar& operator+=(float x) { return *this = static_cast<float>(*this) + x; }
  NYBBLE_INLINE Scalar& operator-=(float x) { return *this = static_cast<float>(*this) - x; }
  NYBBLE_INLINE Scalar& operator*=(float x) { return *this = static_cast<float>(*this) * x; }
  NYBBLE_INLINE Scalar& operator/=(float x) { return *this = static_cast<float>(*this) / x; }
};

using bf16 = Scalar<numerics::BFloat16Codec>;
using f16 = Scalar<numerics::Float16Codec>;
/// A type for each format: `E4M3`, `E2M1`, `Int8` and so on. Each takes one byte, with its code in the low bits.
/// Finite values saturate. `E8M0` rounds up, and ignores the sign.
#define NYBBLE_SCALAR(Name, ...) using Name = Scalar<numerics::NarrowCodec<Format::k##Name>>;
NYBBLE_FORMATS(NYBBLE_SCALAR)
#undef NYBBLE_SCALAR

// NOLINTBEGIN(bugprone-macro-parentheses)
#define NYBBLE_OPERATOR(sign)                                                   \
  template <class Codec>                                                        \
  NYBBLE_INLINE Scalar<Codec> operator sign(Scalar<Codec> a, Scalar<Codec> b) { \
    return static_cast<float>(a) sign static_cast<float>(b);                    \
  }
#define NYBBLE_UNARY(name, ...)                               \
  template <class Codec>                                      \
  NYBBLE_ELEMENTARY Scalar<Codec> name(Scalar<Codec> value) { \
    const float x = value;                                    \
    return __VA_ARGS__;                                       \
  }
#define NYBBLE_BINARY(name, function)                                      \
  template <class Codec>                                                   \
  NYBBLE_ELEMENTARY Scalar<Codec> name(Scalar<Codec> a, Scalar<Codec> b) { \
    return elementary::function(a, b);                                     \
  }
// NOLINTEND(bugprone-macro-parentheses)

NYBBLE_OPERATOR(+)
NYBBLE_OPERATOR(-)
NYBBLE_OPERATOR(*)
NYBBLE_OPERATOR(/)
NYBBLE_UNARY(abs, elementary::abs(x))
NYBBLE_UNARY(floor, elementary::floor(x))
NYBBLE_UNARY(ceil, elementary::ceil(x))
NYBBLE_UNARY(trunc, elementary::trunc(x))
NYBBLE_UNARY(rint, elementary::rint(x))
NYBBLE_UNARY(sqrt, elementary::sqrt(x))
NYBBLE_UNARY(rsqrt, 1 / elementary::sqrt(x))
NYBBLE_UNARY(reciprocal, 1 / x)
NYBBLE_UNARY(exp, elementary::exp(x))
NYBBLE_UNARY(exp2, elementary::exp2(x))
NYBBLE_UNARY(exp10, elementary::pow(10, x))
NYBBLE_UNARY(log, elementary::log(x))
NYBBLE_UNARY(log2, elementary::log2(x))
NYBBLE_UNARY(log10, elementary::log2(x) * 0.30103F)
NYBBLE_UNARY(sin, elementary::sin(x))
NYBBLE_UNARY(cos, elementary::cos(x))
NYBBLE_UNARY(tanh, elementary::tanh(x))
NYBBLE_UNARY(erf, elementary::erf(x))
NYBBLE_BINARY(min, minimum)
NYBBLE_BINARY(max, maximum)
NYBBLE_BINARY(pow, pow)

#undef NYBBLE_OPERATOR
#undef NYBBLE_UNARY
#undef NYBBLE_BINARY

template <class Codec>
NYBBLE_ELEMENTARY Scalar<Codec> fma(Scalar<Codec> a, Scalar<Codec> b, Scalar<Codec> c) {
  return elementary::fma(a, b, c);
}

template <class Codec>
NYBBLE_INLINE bool isnan(Scalar<Codec> x) {
  return numerics::is_nan(x);
}

template <class Codec>
NYBBLE_INLINE bool isinf(Scalar<Codec> x) {
  return numerics::magnitude_bits(x) == numerics::kInfBits;
}

}  // namespace nybble
