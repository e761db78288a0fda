// The narrow number formats, as rows of one table.
#pragma once

#include "nybble/numerics/bits.h"

// A row has the C++ name, the name, and the fields of `FormatSpec`. A new one goes last.
// clang-format off
#define NYBBLE_FORMATS(ROW)                                               \
  ROW(E4M3,     "e4m3",     4, 3,   7,    448.0F, kTopCodeIsNan)          \
  ROW(E5M2,     "e5m2",     5, 2,  15,  57344.0F, kIeee)                  \
  ROW(E4M3Fnuz, "e4m3fnuz", 4, 3,   8,    240.0F, kNegativeZeroIsNan)     \
  ROW(E5M2Fnuz, "e5m2fnuz", 5, 2,  16,  57344.0F, kNegativeZeroIsNan)     \
  ROW(E4M3B15,  "e4m3b15",  4, 3,  15,    1.875F, kNone)                  \
  ROW(E2M3,     "e2m3",     2, 3,   1,      7.5F, kNone)                  \
  ROW(E3M2,     "e3m2",     3, 2,   3,     28.0F, kNone)                  \
  ROW(E2M1,     "e2m1",     2, 1,   1,      6.0F, kNone)                  \
  ROW(E8M0,     "e8m0",     8, 0, 127,  0x1p127F, kTopCodeIsNan)          \
  ROW(Int8,     "int8",     1, 6,   1, 1.984375F, kTwosComplement)
// clang-format on

namespace nybble {

#define NYBBLE_ENUMERATOR(Name, ...) k##Name,
enum class Format : numerics::u8 { NYBBLE_FORMATS(NYBBLE_ENUMERATOR) };
#undef NYBBLE_ENUMERATOR

#define NYBBLE_PLUS_ONE(...) +1  // NOLINT(bugprone-macro-parentheses)
inline constexpr unsigned kFormatCount = NYBBLE_FORMATS(NYBBLE_PLUS_ONE);
#undef NYBBLE_PLUS_ONE

namespace numerics {

/// Which codes do not mean what their fields say.
enum class Specials : u8 {
  kNone,
  kTopCodeIsNan,       ///< no Inf
  kIeee,               ///< the top exponent holds Inf and NaN
  kNegativeZeroIsNan,  ///< no Inf and no -0: AMD's FNUZ
  kTwosComplement,     ///< a negative value is minus the code of its magnitude: no Inf, NaN or -0
};

/// A code is a sign, an exponent field and a mantissa field, from the top bit down. E8M0 is the exponent alone.
/// With one exponent bit, values are evenly spaced, and a magnitude's code is an integer count of steps.
struct FormatSpec {
  int exponent_bits;
  int mantissa_bits;
  int bias;
  float max;
  Specials specials;

  [[nodiscard]] NYBBLE_INLINE int bits() const { return smaller(1 + exponent_bits + mantissa_bits, 8); }
  [[nodiscard]] NYBBLE_INLINE u32 sign_bit() const { return 1U << (exponent_bits + mantissa_bits); }
  [[nodiscard]] NYBBLE_INLINE u32 infinity_code() const { return sign_bit() - (1U << mantissa_bits); }
  [[nodiscard]] NYBBLE_INLINE bool is_integer() const { return specials == Specials::kTwosComplement; }
  [[nodiscard]] NYBBLE_INLINE bool has_nan() const { return specials != Specials::kNone && !is_integer(); }
  [[nodiscard]] NYBBLE_INLINE u32 nan_code() const {
    return specials == Specials::kNegativeZeroIsNan ? sign_bit() : sign_bit() - 1;
  }
  /// The lowest unsigned code that is Inf or NaN. Above every code if there is none.
  [[nodiscard]] NYBBLE_INLINE u32 first_special_code() const {
    return specials == Specials::kIeee ? infinity_code() : (specials == Specials::kTopCodeIsNan ? nan_code() : ~0U);
  }
  /// The float32 exponent field of the smallest normal value.
  [[nodiscard]] NYBBLE_INLINE u32 min_exponent_field() const { return static_cast<u32>(128 - bias); }
  /// floor(log2(max)).
  [[nodiscard]] NYBBLE_INLINE int max_exponent() const { return static_cast<int>(to_bits(max) >> 23) - 127; }
};

NYBBLE_INLINE FormatSpec float16_spec() { return {5, 10, 15, 65504.0F, Specials::kIeee}; }

NYBBLE_INLINE FormatSpec spec(Format format) {
#define NYBBLE_CASE(Name, name, exponent_bits, mantissa_bits, bias, max, specials) \
  case Format::k##Name:                                                            \
    return {exponent_bits, mantissa_bits, bias, max, Specials::specials};
  switch (format) { NYBBLE_FORMATS(NYBBLE_CASE) }
#undef NYBBLE_CASE
  __builtin_unreachable();
}

}  // namespace numerics
}  // namespace nybble
