// The random bits of stochastic rounding: a pure function of a seed and an element's place, so that neither the
// device nor the number of threads changes them.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble::numerics {

struct Random128 {
  u32 x, y, z, w;
};

inline constexpr int kPhiloxRounds = 10;
inline constexpr u32 kPhiloxMultiplierX = 0xD2511F53U;
inline constexpr u32 kPhiloxMultiplierZ = 0xCD9E8D57U;
inline constexpr u32 kPhiloxKeyStepLow = 0x9E3779B9U;
inline constexpr u32 kPhiloxKeyStepHigh = 0xBB67AE85U;

/// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
NYBBLE_INLINE Random128 philox(Random128 counter, u64 key) {
  auto key_low = static_cast<u32>(key);
  auto key_high = static_cast<u32>(key >> 32);
  NYBBLE_UNROLL
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const u32 x_high = static_cast<u32>((u64{kPhiloxMultiplierX} * counter.x) >> 32);
    const u32 z_high = static_cast<u32>((u64{kPhiloxMultiplierZ} * counter.z) >> 32);
    counter = {z_high ^ counter.y ^ key_low, kPhiloxMultiplierZ * counter.z, x_high ^ counter.w ^ key_high,
               kPhiloxMultiplierX * counter.x};
    key_low += kPhiloxKeyStepLow;
    key_high += kPhiloxKeyStepHigh;
  }
  return counter;
}

inline constexpr int kElementsPerDraw = 16;

/// One byte, lowest first, for each element of `row` from column `16 * run` on. Copies of one tensor that must
/// round independently take different streams.
NYBBLE_INLINE Random128 rounding_bits(u64 seed, u32 stream, u64 row, u32 run) {
  return philox({run, static_cast<u32>(row), static_cast<u32>(row >> 32), stream}, seed);
}

}  // namespace nybble::numerics
