// Transformer Engine's random Hadamard transform, which spreads an outlier over its run of 16.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble::numerics {

inline constexpr int kHadamardRun = 16;

/// The fixed random signs, times the 1/4 that makes the transform orthogonal.
NYBBLE_INLINE float hadamard_weight(int index) { return ((0xD7E8U >> index) & 1U) != 0 ? -0.25F : 0.25F; }

/// These four stages fix the order of the sums, which Transformer Engine leaves open.
NYBBLE_INLINE void hadamard_butterflies(float* run) {
  NYBBLE_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    NYBBLE_UNROLL
    for (int pair = 0; pair < kHadamardRun / 2; ++pair) {
      const int span = 1 << stage;
      const int low = pair + (pair & -span);
      const float difference = run[low] - run[low + span];
      run[low] += run[low + span];
      run[low + span] = difference;
    }
  }
}

/// Transforms 16 values in place. The quantizer then rounds them to bfloat16.
NYBBLE_INLINE void hadamard(float* run) {
  NYBBLE_UNROLL
  for (int i = 0; i < kHadamardRun; ++i) {
    run[i] *= hadamard_weight(i);
  }
  run[0] += 0.0F;  // as a matrix product would, start each sum from +0, so that no result is -0
  hadamard_butterflies(run);
}

NYBBLE_INLINE void inverse_hadamard(float* run) {
  NYBBLE_UNROLL
  for (int i = 0; i < kHadamardRun; ++i) {
    run[i] *= 0.25F;
  }
  hadamard_butterflies(run);
  NYBBLE_UNROLL
  for (int i = 0; i < kHadamardRun; ++i) {
    run[i] *= 4 * hadamard_weight(i);
  }
}

}  // namespace nybble::numerics
