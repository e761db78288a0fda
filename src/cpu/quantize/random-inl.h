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

/// A draw takes a 64-bit lane of each word of the state, and only the low half of the lane counts. So a product needs
/// no shuffle to give its low word, and one to give its high word.
inline constexpr Index kDrawsPerVector = kLanes / 2;
inline constexpr Index kElementsPerVector = kDrawsPerVector * numerics::kElementsPerDraw;

/// A byte for each element of a tile, made a few rows at a time.
class RandomRows {
 public:
  RandomRows(const QuantizeTarget& target, Region region, const TileWorkspace& workspace)
      : seed_(target.seed),
        stream_(static_cast<u32>(target.q.axis)),
        first_row_(target.first_row + region.row),
        first_run_(static_cast<u32>(region.col / numerics::kElementsPerDraw)),
        rows_(region.rows),
        cols_(region.cols),
        pitch_(round_up(region.cols, TileWorkspace::kRandomAlignment)),
        bytes_(workspace.random) {}

  /// Takes the rows in order.
  HWY_INLINE const u8* row(Index index) {
    if (index == end_) {
      start_ = index;
      const std::uint64_t place = first_row_ + index;
      const bool takes_many = index + kChains <= rows_ && place >> 32 == (place + kChains - 1) >> 32;
      takes_many ? draw<kChains>(place) : draw<1>(place);
      end_ += takes_many ? kChains : 1;
    }
    return bytes_ + (index - start_) * pitch_;
  }

 private:
  /// Vectors in flight, to hide the latency of the rounds. In different rows they share part of the first three.
  static constexpr Index kChains = HWY_ARCH_X86 && kLanes < 16 ? 2 : TileWorkspace::kRandomRows;

  struct State {
    U32s x, y, z, w;
  };

  static HWY_INLINE U32s product(U32s a, u32 b) { return hn::BitCast(kU32, hn::MulEven(a, hn::Set(kU32, b))); }

  static HWY_INLINE State advance(const State& s, u32 key_low, u32 key_high) {
    const U32s of_x = product(s.x, numerics::kPhiloxMultiplierX);
    const U32s of_z = product(s.z, numerics::kPhiloxMultiplierZ);
    return {hn::Xor3(hn::Reverse2(kU32, of_z), s.y, hn::Set(kU32, key_low)), of_z,
            hn::Xor3(hn::Reverse2(kU32, of_x), s.w, hn::Set(kU32, key_high)), of_x};
  }

  static HWY_INLINE void store(const State& s, u8* out) {
    const hn::ScalableTag<std::uint64_t> tag;
    const auto first = hn::BitCast(tag, hn::InterleaveEven(kU32, s.x, s.y));
    const auto second = hn::BitCast(tag, hn::InterleaveEven(kU32, s.z, s.w));
    hn::Store(hn::BitCast(kU8, hn::InterleaveLower(tag, first, second)), kU8, out);
    hn::Store(hn::BitCast(kU8, hn::InterleaveUpper(tag, first, second)), kU8, out + kChunk);
  }

  template <Index kRows>
  HWY_NOINLINE void draw(std::uint64_t place) const {
    constexpr Index kAlong = kChains / kRows;
    // The order of the draws that `store` puts right.
    const U32s lane = hn::Iota(kU32, 0);
    const U32s order = hn::Add(hn::ShiftRight<2>(lane), hn::IfThenElseZero(hn::TestBit(lane, hn::Set(kU32, 2)),
                                                                           hn::Set(kU32, kDrawsPerVector / 2)));
    const RandomRows self = *this;  // a copy, which stores cannot change
    for (Index col = 0; col < self.cols_; col += kAlong * kElementsPerVector) {
      State chains[kChains];
#pragma GCC unroll 4
      for (Index i = 0; i < kChains; ++i) {
        const auto run = static_cast<u32>(col / numerics::kElementsPerDraw + i % kAlong * kDrawsPerVector);
        chains[i] = {hn::Add(order, hn::Set(kU32, self.first_run_ + run)),
                     hn::Set(kU32, static_cast<u32>(place + i / kAlong)), hn::Set(kU32, static_cast<u32>(place >> 32)),
                     hn::Set(kU32, self.stream_)};
      }
#pragma GCC unroll 10
      for (u32 round = 0; round < numerics::kPhiloxRounds; ++round) {
#pragma GCC unroll 4
        for (State& chain : chains) {
          chain = advance(chain, static_cast<u32>(self.seed_) + round * numerics::kPhiloxKeyStepLow,
                          static_cast<u32>(self.seed_ >> 32) + round * numerics::kPhiloxKeyStepHigh);
        }
      }
#pragma GCC unroll 4
      for (Index i = 0; i < kChains; ++i) {
        store(chains[i], self.bytes_ + i / kAlong * self.pitch_ + col + i % kAlong * kElementsPerVector);
      }
    }
  }

  std::uint64_t seed_;
  u32 stream_;
  Index first_row_;
  u32 first_run_;
  Index rows_;
  Index cols_;
  Index pitch_;
  u8* bytes_;
  Index start_ = 0;  // the rows that `bytes_` holds
  Index end_ = 0;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
