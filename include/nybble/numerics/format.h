// The narrow number formats, as rows of one table.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble {

enum class Format : numerics::u8 { kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz, kE4M3B15, kE2M3, kE3M2, kE2M1, kE8M0 };

namespace numerics {

/// Which codes are not numbers.
enum class Specials : u8 {
  kNone,
  kTopCodeIsNan,       ///< no Inf
  kIeee,               ///< the top exponent holds Inf and NaN
  kNegativeZeroIsNan,  ///< no Inf and no -0: AMD's FNUZ
};

/// A code is a sign, an exponent field and a mantissa field, from the top bit down. E8M0 is the exponent alone.
struct FormatSpec {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  float max;
  Specials specials;

  [[nodiscard]] NYBBLE_INLINE int bits() const { return smaller(1 + exponent_bits + mantissa_bits, 8); }
  [[nodiscard]] NYBBLE_INLINE u32 sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] NYBBLE_INLINE u32 infinity_code() const { return sign_bit() - (1U << mantissa_bits); }
  [[nodiscard]] NYBBLE_INLINE bool has_nan() const { return specials != Specials::kNone; }
  [[nodiscard]] NYBBLE_INLINE u32 nan_code() const {
    return specials == Specials::kNegativeZeroIsNan ? sign_bit() : sign_bit() - 1;
  }
  /// The float32 exponent field of the smallest normal value.
  [[nodiscard]] NYBBLE_INLINE u32 min_exponent_field() const { return static_cast<u32>(128 - bias); }
  /// floor(log2(max)).
  [[nodiscard]] NYBBLE_INLINE int max_exponent() const { return static_cast<int>(to_bits(max) >> 23) - 127; }
};

NYBBLE_INLINE FormatSpec float16_spec() { return {5, 10, 15, 65504.0F, Specials::kIeee}; }

NYBBLE_INLINE FormatSpec spec(Format format) {
  switch (format) {
      // clang-format off
    case Format::kE4M3:     return {4, 3,   7,    448.0F, Specials::kTopCodeIsNan};
    case Format::kE5M2:     return {5, 2,  15,  57344.0F, Specials::kIeee};
    case Format::kE4M3Fnuz: return {4, 3,   8,    240.0F, Specials::kNegativeZeroIsNan};
    case Format::kE5M2Fnuz: return {5, 2,  16,  57344.0F, Specials::kNegativeZeroIsNan};
    case Format::kE4M3B15:  return {4, 3,  15,    1.875F, Specials::kNone};
    case Format::kE2M3:     return {2, 3,   1,      7.5F, Specials::kNone};
    case Format::kE3M2:     return {3, 2,   3,     28.0F, Specials::kNone};
    case Format::kE2M1:     return {2, 1,   1,      6.0F, Specials::kNone};
    case Format::kE8M0:     return {8, 0, 127, 0x1p127F, Specials::kTopCodeIsNan};
      // clang-format on
  }
  __builtin_unreachable();
}

}  // namespace numerics
}  // namespace nybble
