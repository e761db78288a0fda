// A tile's scales, in the forms that rounders read along a row.
#if defined(NYBBLE_FACTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_FACTORS_INL_H
#undef NYBBLE_FACTORS_INL_H
#else
#define NYBBLE_FACTORS_INL_H
#endif

#include "cpu/quantize/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// How many scales `kPair` neighbouring elements have.
enum class Scales : u8 { kOne, kTwo, kEach };

/// Float32 multipliers, for any input and scale.
template <Scales kKind>
class Multipliers {
 public:
  /// Puts multipliers for each column in the order that `load_even_odd` gives.
  static void arrange(float* multipliers, Index count) {
    for (Index i = 0; kKind == Scales::kEach && i < count; i += kPair) {
      const auto [even, odd] = load_even_odd(multipliers + i);
      hn::StoreU(even, kF32, multipliers + i);
      hn::StoreU(odd, kF32, multipliers + i + kLanes);
    }
  }

  Multipliers(const TileWorkspace& workspace, int shift) : Multipliers(workspace.multipliers, shift) {}

  [[nodiscard]] Multipliers from(Index block) const { return {first_ + block, shift_}; }

  /// The values from column `col` on, scaled.
  [[nodiscard]] HWY_INLINE EvenOdd operator()(EvenOdd x, std::size_t col) const {
    if constexpr (kKind == Scales::kEach) {
      return {x.even * hn::LoadU(kF32, first_ + col), x.odd * hn::LoadU(kF32, first_ + col + kLanes)};
    } else {
      const float* at = first_ + (col >> (kKind == Scales::kTwo ? kLaneBits : shift_));
      F32s both = hn::Set(kF32, at[0]);
      if constexpr (kKind == Scales::kTwo) {
        both = hn::IfThenElse(hn::FirstN(kF32, kLanes / 2), both, hn::Set(kF32, at[1]));
      }
      return {x.even * both, x.odd * both};
    }
  }

 private:
  Multipliers(const float* first, int shift) : first_(first), shift_(shift) {}

  const float* first_;
  int shift_;
};

/// A power-of-two scale only moves the exponent of a bfloat16, so that all the work fits 16-bit lanes. A block's
/// threshold is the bits of the input that its scale takes to a given value.
template <bool kPerColumn>
class Thresholds {
 public:
  /// `value` is the bits of a bfloat16. Fails if a block is poisoned, or so tiny that subnormal inputs count.
  static bool arrange(u32 value, Index count, const TileWorkspace& workspace) {
    const U32s largest = hn::Set(kU32, numerics::to_bits(0x1p100F));
    const U32s top = hn::Set(kU32, (value << 16) + numerics::to_bits(1.0F));
    const float* multipliers = workspace.multipliers;
    const float* amax = workspace.amax;
    void* out = workspace.thresholds;
    auto usable = hn::FirstN(kU32, kLanes);
    for (Index i = 0; i < count; i += kLanes) {
      const U32s multiplier = hn::BitCast(kU32, hn::LoadU(kF32, multipliers + i));
      const auto all_zero = hn::Eq(hn::BitCast(kU32, hn::LoadU(kF32, amax + i)), hn::Zero(kU32));
      usable = hn::And(usable, hn::Or(all_zero, hn::Lt(hn::Sub(multiplier, hn::Set(kU32, 1U << 23)), largest)));
      const U32s threshold = hn::Sub(top, hn::Min(multiplier, largest));
      const U32s low = hn::ShiftRight<16>(threshold);
      if constexpr (kPerColumn) {
        hn::StoreU(hn::TruncateTo(kHalfU16, low), kHalfU16, static_cast<u16*>(out) + i);
      } else {
        hn::StoreU(hn::Or(threshold, low), kU32, static_cast<u32*>(out) + i);
      }
    }
    return hn::AllTrue(kU32, usable);
  }

  Thresholds(const TileWorkspace& workspace, int shift)
      : Thresholds(static_cast<const u16*>(workspace.thresholds), shift) {}

  [[nodiscard]] Thresholds from(Index block) const { return {first_ + block * (kPerColumn ? 1 : 2), shift_}; }

  /// Those of `kPair` columns.
  [[nodiscard]] HWY_INLINE U16s operator[](std::size_t col) const {
    return kPerColumn ? hn::LoadU(kU16, first_ + col)
                      : hn::BitCast(kU16, hn::Set(kU32, pointer_cast<const u32>(first_)[col >> shift_]));
  }

 private:
  Thresholds(const u16* first, int shift) : first_(first), shift_(shift) {}

  const u16* first_;
  int shift_;
};

/// The top 16 bits of `kPair` values.
HWY_INLINE U16s load_tops(const BFloat16* x) { return hn::LoadU(kU16, pointer_cast<const u16>(x)); }
HWY_INLINE U16s load_tops(const float* x) {
  return hn::ConcatOdd(kU16, hn::BitCast(kU16, hn::LoadU(kF32, x + kLanes)), hn::BitCast(kU16, hn::LoadU(kF32, x)));
}

/// What a rounder reads for one row.
template <class T, class Factors>
struct ScaledRow {
  const T* x;
  Factors factors;
  const u8* random;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
