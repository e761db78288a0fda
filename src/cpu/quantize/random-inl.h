// The vector form of `numerics::rounding_bits`, which compilers vectorise at a third of this speed.
#if defined(NYBBLE_RANDOM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_RANDOM_INL_H
#undef NYBBLE_RANDOM_INL_H
#else
#define NYBBLE_RANDOM_INL_H
#endif

#include "cpu/quantize/job.h"
#include "cpu/simd/vectors-inl.h"
#include "nybble/numerics/random.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

HWY_INLINE void multiply_wide(U32s a, u32 b, U32s& high, U32s& low) {
  const U32s even = hn::BitCast(kU32, hn::MulEven(a, hn::Set(kU32, b)));
  const U32s odd = hn::BitCast(kU32, hn::MulOdd(a, hn::Set(kU32, b)));
  high = hn::InterleaveOdd(kU32, even, odd);
  low = hn::InterleaveEven(kU32, even, odd);
}

/// One random byte for each of `width` elements of a row of the tile, and more up to a multiple of 512.
HWY_NOINLINE inline void draw_row(const QuantizeTarget& target, Index row, Index col, Index width,
                                  u32* HWY_RESTRICT out) {
  constexpr Index kChains = 2;  // to hide the latency of the rounds
  const std::uint64_t place = target.first_row + row;
  for (Index draw = 0; draw < width / numerics::kElementsPerDraw; draw += kChains * kLanes) {
    U32s state[kChains][4];
    for (Index i = 0; i < kChains; ++i) {
      state[i][0] = hn::Iota(kU32, static_cast<u32>(col / numerics::kElementsPerDraw + draw + i * kLanes));
      state[i][1] = hn::Set(kU32, static_cast<u32>(place));
      state[i][2] = hn::Set(kU32, static_cast<u32>(place >> 32));
      state[i][3] = hn::Set(kU32, static_cast<u32>(target.q.axis));
    }
    U32s key_low = hn::Set(kU32, static_cast<u32>(target.seed));
    U32s key_high = hn::Set(kU32, static_cast<u32>(target.seed >> 32));
#pragma GCC unroll 10
    for (int round = 0; round < numerics::kPhiloxRounds; ++round) {
#pragma GCC unroll 2
      for (auto& [x, y, z, w] : state) {
        const U32s y_keyed = hn::Xor(y, key_low);
        const U32s w_keyed = hn::Xor(w, key_high);
        multiply_wide(x, numerics::kPhiloxMultiplierX, x, w);
        multiply_wide(z, numerics::kPhiloxMultiplierZ, z, y);
        const U32s x_high = x;
        x = hn::Xor(z, y_keyed);
        z = hn::Xor(x_high, w_keyed);
      }
      key_low = hn::Add(key_low, hn::Set(kU32, numerics::kPhiloxKeyStepLow));
      key_high = hn::Add(key_high, hn::Set(kU32, numerics::kPhiloxKeyStepHigh));
    }
    for (const auto& [x, y, z, w] : state) {
      hn::StoreInterleaved4(x, y, z, w, kU32, out);
      out += 4 * kLanes;
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
