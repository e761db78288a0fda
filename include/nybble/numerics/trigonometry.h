// Sine and cosine with the same bits on every device.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble::numerics {

struct SineCosine {
  float sine;
  float cosine;
};

/// Each within 2^-23 of the truth for angles up to 2^24. Both are NaN from 2^40 on, where no phase is left.
NYBBLE_INLINE SineCosine sine_cosine(float angle) {
  constexpr double kQuarterTurn = 1.57079632679489661923;
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double quarters = static_cast<double>(angle) * (1 / kQuarterTurn);
  const double rounded = quarters + kRounder;
  const auto quadrant = static_cast<u32>(__builtin_bit_cast(u64, rounded));
  const auto rest = static_cast<float>((quarters - (rounded - kRounder)) * kQuarterTurn);
  const float x = magnitude(angle) < 0x1p40F ? rest : from_bits(kNanBits);

  const float z = x * x;
  const float sine = x + x * z * (-1.0F / 6 + z * (1.0F / 120 + z * (-1.0F / 5040 + z * (1.0F / 362880))));
  const float cosine =
      1 + z * (-1.0F / 2 + z * (1.0F / 24 + z * (-1.0F / 720 + z * (1.0F / 40320 + z * (-1.0F / 3628800)))));
  const bool swapped = (quadrant & 1U) != 0;
  return {from_bits(to_bits(swapped ? cosine : sine) ^ (quadrant << 30 & kSignBit)),
          from_bits(to_bits(swapped ? sine : cosine) ^ ((quadrant + 1) << 30 & kSignBit))};
}

}  // namespace nybble::numerics
