// The vector form of `numerics::hadamard_butterflies`.
#if defined(NYBBLE_BUTTERFLIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_BUTTERFLIES_INL_H
#undef NYBBLE_BUTTERFLIES_INL_H
#else
#define NYBBLE_BUTTERFLIES_INL_H
#endif

#include "cpu/simd/even_odd-inl.h"
#include "nybble/numerics/hadamard.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

inline constexpr int kRun = numerics::kHadamardRun;

/// The stages in which a butterfly's partner is in another vector.
template <int kCount>
HWY_INLINE void butterflies(F32s* run) {
  constexpr int kStages = std::countr_zero(unsigned{kCount});
#pragma GCC unroll 4
  for (int stage = 0; stage < kStages; ++stage) {
#pragma GCC unroll 8
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int span = 1 << stage;
      const int low = pair + (pair & -span);
      const F32s difference = hn::Sub(run[low], run[low + span]);
      run[low] = hn::Add(run[low], run[low + span]);
      run[low + span] = difference;
    }
  }
}

/// For runs along a row, split into even and odd: the lanes that a run takes in a vector, and the vectors.
inline constexpr int kRunLanes = std::min<int>(kLanes, kRun / 2);
inline constexpr int kRunVectors = kRun / 2 / kRunLanes;

/// `v` with each lane exchanged for the one `kSpan` away.
template <int kSpan>
HWY_INLINE F32s partners(F32s v) {
  if constexpr (kSpan == 1) {
    return hn::Reverse2(kF32, v);
  } else if constexpr (kSpan == 2) {
    return hn::Per4LaneBlockShuffle<1, 0, 3, 2>(v);
  } else {
    return hn::SwapAdjacentBlocks(v);
  }
}

template <int kSpan = 1>
HWY_INLINE F32s lane_butterflies(F32s v) {
  if constexpr (kSpan < kRunLanes) {
    const auto is_high = hn::RebindMask(kF32, hn::TestBit(hn::Iota(kU32, 0), hn::Set(kU32, kSpan)));
    const F32s signs = hn::IfThenElse(is_high, hn::Set(kF32, -1), hn::Set(kF32, 1));
    return lane_butterflies<2 * kSpan>(hn::MulAdd(v, signs, partners<kSpan>(v)));
  }
  return v;
}

/// Whole runs along a row.
struct Runs {
  static constexpr Index kLength = kRunVectors * kPair;

  F32s even[kRunVectors];
  F32s odd[kRunVectors];

  template <class T>
  static HWY_INLINE Runs load(const T* x) {
    Runs runs;
    for (int v = 0; v < kRunVectors; ++v) {
      const EvenOdd values = load_even_odd(x + v * kPair);
      runs.even[v] = values.even;
      runs.odd[v] = values.odd;
    }
    return runs;
  }

  /// Each `numerics::hadamard_weight`, times `kFactor`.
  template <int kFactor>
  static HWY_INLINE Runs weights() {
    static constexpr auto kWeights = table_of<float, kLength>(
        [](Index i) { return kFactor * numerics::hadamard_weight(static_cast<int>(i % kRun)); });
    return load(kWeights.data());
  }

  HWY_INLINE void multiply(const Runs& factors) {
    for (int v = 0; v < kRunVectors; ++v) {
      even[v] *= factors.even[v];
      odd[v] *= factors.odd[v];
    }
  }

  HWY_INLINE void mix() {
    for (int v = 0; v < kRunVectors; ++v) {
      F32s pair[] = {even[v], odd[v]};
      butterflies<2>(pair);
      even[v] = lane_butterflies(pair[0]);
      odd[v] = lane_butterflies(pair[1]);
    }
    butterflies<kRunVectors>(even);
    butterflies<kRunVectors>(odd);
  }
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
