// Rounders for the packed format, E2M1. It has so few values that a table or three straight lines hold all of them,
// which takes half the instructions that any format's fields do.
#if defined(NYBBLE_NIBBLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_NIBBLES_INL_H
#undef NYBBLE_NIBBLES_INL_H
#else
#define NYBBLE_NIBBLES_INL_H
#endif

#include "cpu/quantize/factors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

using Nibbles = hn::Vec<hn::Half<hn::ScalableTag<u8>>>;

/// Narrows within each 128-bit block: 8 lanes of `a`, then 8 of `b`. `pack_nibbles` restores the order.
template <class Tag>
HWY_INLINE U8s narrow_blocks(Tag tag, U16s a, U16s b) {
  return hn::BitCast(kU8, hn::ReorderDemote2To(tag, hn::BitCast(kI16, a), hn::BitCast(kI16, b)));
}

/// Gives the signs of `x` to unsigned codes, each in the high nibble of its byte, and packs them.
template <class T>
HWY_INLINE Nibbles pack_nibbles(U8s codes, const T* x) {
  const U8s with_signs = hn::OrAnd(codes, narrow_blocks(kI8, load_tops(x), load_tops(x + kPair)), hn::Set(kU8, 0x80));
  const U16s pairs = hn::BitCast(kU16, with_signs);
  const U16s in_high_bytes = hn::Mul(pairs, hn::Set(kU16, 0x11));
  constexpr Index kBlocks = kLanes / 4;
  if constexpr (kPermutesBytes) {
    HWY_ALIGN static constexpr auto kOrder =
        table_of<u8, kChunk>([](Index i) { return i / 4 % kBlocks * 16 + i / kLanes % 2 * 8 + i % 4 * 2 + 1; });
    const auto order = hn::SetTableIndices(kU8, kOrder.data());
    return hn::LowerHalf(kHalfU8, hn::TableLookupLanes(hn::BitCast(kU8, in_high_bytes), order));
  } else if constexpr (kBlocks == 1) {
    return hn::TruncateTo(kHalfU8, hn::ShiftRight<8>(in_high_bytes));
  } else {
    HWY_ALIGN static constexpr auto kHighBytes = table_of<u8, kChunk>([](Index i) { return i % 8 * 2 + 1; });
    const U8s bytes = hn::TableLookupBytes(hn::BitCast(kU8, in_high_bytes), hn::Load(kU8, kHighBytes.data()));
    return hn::LowerHalf(kHalfU8, hn::BitCast(kU8, transpose_blocks(hn::BitCast(kU32, bytes))));
  }
}

/// Rounds to nearest. The midpoints between values have at most two mantissa bits, so a magnitude's exponent and those
/// two bits name a cell, all of which has one code.
template <class FactorsOfRow>
class NibbleRounder {
 public:
  using Factors = FactorsOfRow;
  static constexpr bool kStochastic = false;
  static constexpr bool kAvailable = true;

  /// Cell 1 starts just above 0.25, the first midpoint.
  static constexpr u32 threshold(const numerics::FormatSpec& /*f*/) { return kFirstMidpoint + 1 - kCell; }

  explicit NibbleRounder(const numerics::FormatSpec& f)
      : ties_up_(hn::Set(kU16, 2 * kCell)),
        last_bit_(hn::Set(kU16, 1)),
        magnitude_(hn::Set(kU16, 0x7FFF)),
        threshold_(hn::Set(kU16, threshold(f))),
        last_cell_(hn::Set(kU8, 18)) {}

  template <class T>
  [[nodiscard]] HWY_INLINE Nibbles operator()(const ScaledRow<T, Factors>& row, Index col) const {
    const U8s cells = narrow_blocks(kU8, cells_of(row, col), cells_of(row, col + kPair));
    return pack_nibbles(codes_of(hn::Min(cells, last_cell_)), row.x + col);
  }

 private:
  static constexpr u32 kFirstMidpoint = numerics::to_bfloat16(0.25F);
  static constexpr u32 kCell = 0x20;

  static constexpr u32 code_of(Index cell) {
    return numerics::saturate(numerics::spec(Format::kE2M1), numerics::from_bfloat16(threshold({}) + cell * kCell))
           << 4;
  }

  static HWY_INLINE U8s codes_of(U8s cells) {
    if constexpr (kPermutesBytes) {
      HWY_ALIGN static constexpr auto kCodes = table_of<u8, kChunk>(code_of);
      return hn::TableLookupLanes(hn::Load(kU8, kCodes.data()), hn::IndicesFromVec(kU8, cells));
    } else {
      // To fit 16 entries, cells 1 to 3 share one, and cell 0 wraps around and finds zero.
      HWY_ALIGN static constexpr auto kCodes = table_of<u8, kChunk>([](Index i) { return code_of(i % 16 + 3); });
      const U8s entries = hn::SaturatedSub(hn::Sub(cells, hn::Set(kU8, 1)), hn::Set(kU8, 2));
      return hn::TableLookupBytesOr0(hn::Load(kU8, kCodes.data()), entries);
    }
  }

  /// A cell holds its upper edge. Setting the last bit lifts a magnitude off that edge if it is inexact, or if its top
  /// mantissa bit is set, which is where ties go up.
  [[nodiscard]] HWY_INLINE U16s cells_of(U16s high, U16s low, U16s threshold) const {
    const U16s lifts = hn::Min(hn::OrAnd(low, high, ties_up_), last_bit_);
    return hn::ShiftRight<5>(hn::SaturatedSub(hn::OrAnd(lifts, high, magnitude_), threshold));
  }

  template <bool kPerColumn>
  [[nodiscard]] HWY_INLINE U16s cells_of(const ScaledRow<BFloat16, Thresholds<kPerColumn>>& row, Index col) const {
    return cells_of(load_tops(row.x + col), hn::Zero(kU16), row.factors[col]);
  }

  template <class T, Scales kKind>
  [[nodiscard]] HWY_INLINE U16s cells_of(const ScaledRow<T, Multipliers<kKind>>& row, Index col) const {
    const auto [even, odd] = row.factors(load_even_odd(row.x + col), col);
    return cells_of(merge_halves<true>(even, odd), merge_halves<false>(even, odd), threshold_);
  }

  U16s ties_up_;
  U16s last_bit_;
  U16s magnitude_;
  U16s threshold_;
  U8s last_cell_;
};

/// The code before rounding is the least of 2x, x + 2 and x / 2 + 4. This takes it with 8 bits of fraction, and adds
/// the random byte.
template <Scales kKind>
class StochasticNibbleRounder {
 public:
  using Factors = Multipliers<kKind>;
  static constexpr bool kStochastic = true;

  explicit StochasticNibbleRounder(const numerics::FormatSpec& /*f*/) {}

  template <class T>
  [[nodiscard]] HWY_INLINE Nibbles operator()(const ScaledRow<T, Factors>& row, Index col) const {
    const U8s codes = narrow_blocks(kU8, round_half(row, col), round_half(row, col + kPair));
    return pack_nibbles(hn::And(codes, hn::Set(kU8, 0x70)), row.x + col);
  }

 private:
  static HWY_INLINE I32s doubled(F32s magnitude) {
    // The definition adds its noise in float32, which rounds a sum up to 1 from 2^-25 below.
    const F32s slack = hn::Set(kF32, 0x1.FFFFFEp-18F);
    const U32s clamped = hn::Min(hn::BitCast(kU32, magnitude), hn::Set(kU32, numerics::to_bits(6.0F)));
    return hn::ConvertInRangeTo(kI32, hn::MulAdd(hn::BitCast(kF32, clamped), hn::Set(kF32, 512), slack));
  }

  template <class T>
  static HWY_INLINE U16s round_half(const ScaledRow<T, Factors>& row, Index col) {
    const auto [even, odd] = row.factors(load_magnitudes(row.x + col), col);
    const U16s steep = merge_halves<false>(doubled(even), doubled(odd));
    const U16s middle = hn::AverageRound(steep, hn::Set(kU16, 4 * 256 - 1));
    const U16s flat = hn::AverageRound(middle, hn::Set(kU16, 6 * 256 - 1));
    const U16s random = hn::PromoteTo(kU16, hn::Load(kHalfU8, row.random + col));
    return hn::ShiftRight<4>(hn::Add(hn::Min(hn::Min(steep, middle), flat), random));
  }
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
