// From scaled magnitudes to unsigned codes, a vector at a time.
#if defined(NYBBLE_ROUNDERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ROUNDERS_INL_H
#undef NYBBLE_ROUNDERS_INL_H
#else
#define NYBBLE_ROUNDERS_INL_H
#endif

#include "cpu/quantize/amax-inl.h"
#include "cpu/quantize/random-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// `2 * kLanes` neighbouring values. Bfloat16 splits into even and odd with no shuffle, and codes merge back likewise.
template <class V>
struct EvenOdd {
  V even;
  V odd;
};

HWY_INLINE EvenOdd<F32s> load_even_odd(const float* x) {
  const F32s low = hn::LoadU(kF32, x);
  const F32s high = hn::LoadU(kF32, x + kLanes);
  return {hn::ConcatEven(kF32, high, low), hn::ConcatOdd(kF32, high, low)};
}

HWY_INLINE EvenOdd<F32s> load_magnitudes(const float* x) {
  const auto [even, odd] = load_even_odd(x);
  return {hn::Abs(even), hn::Abs(odd)};
}

HWY_INLINE EvenOdd<F32s> load_magnitudes(const BFloat16* x) {
  const U32s pairs = Magnitudes<BFloat16>::load(x);
  return {hn::BitCast(kF32, hn::ShiftLeft<16>(pairs)), hn::BitCast(kF32, hn::And(pairs, hn::Set(kU32, 0xFFFF0000U)))};
}

/// How many multipliers `2 * kLanes` neighbouring elements have.
enum class Multipliers : u8 { kOne, kTwo, kEach };

/// The vector form of `numerics::round_magnitude` and `round_magnitude_stochastically`, for any input and multiplier.
template <Multipliers kKind, bool kStochastic>
class FloatRounder {
 public:
  FloatRounder(const QuantizeTarget& target, const TileWorkspace& workspace)
      : FloatRounder(numerics::spec(target.q.scheme.format), target, workspace) {}

  /// With a multiplier for each column, they must be in the order that `load_even_odd` gives.
  static void arrange(float* multipliers, Index count) {
    for (Index i = 0; kKind == Multipliers::kEach && i < count; i += 2 * kLanes) {
      const auto [even, odd] = load_even_odd(multipliers + i);
      hn::StoreU(even, kF32, multipliers + i);
      hn::StoreU(odd, kF32, multipliers + i + kLanes);
    }
  }

  HWY_INLINE void start_row(Region row, Index first_block) {
    multipliers_ = all_multipliers_ + first_block;
    if constexpr (kStochastic) {
      draw_row(target_, row.row, row.col, row.cols, random_);
    }
  }

  /// The unsigned codes of `kChunk` elements of the row `x`.
  template <class T>
  [[nodiscard]] HWY_INLINE U8s codes(const T* x, Index col) const {
    return hn::Sub(hn::OrderedTruncate2To(kU8, round_half(x, col), round_half(x, col + 2 * kLanes)), code_offset_);
  }

 private:
  FloatRounder(const numerics::FormatSpec& f, const QuantizeTarget& target, const TileWorkspace& workspace)
      : max_(hn::Set(kU32, numerics::to_bits(f.max))),
        min_normal_(hn::Set(kI32, static_cast<int>(f.min_exponent_field() << 23))),
        anchor_step_(hn::Set(kU32, (1U << 23) + (1U << f.mantissa_bits))),
        to_low_bits_(hn::Set(kF32, numerics::power_of_two(f.mantissa_bits - 23))),
        reciprocal_(hn::Set(kU32, (254U + f.mantissa_bits) << 23)),
        to_code_exponent_(hn::Set(kU32, 23 - f.mantissa_bits)),
        code_offset_(hn::Set(kU8, static_cast<u8>(f.min_exponent_field() << f.mantissa_bits))),
        target_(target),
        all_multipliers_(workspace.multipliers),
        random_(workspace.random),
        shift_(target.q.col_shift) {}

  [[nodiscard]] HWY_INLINE EvenOdd<F32s> load_multipliers(Index col) const {
    if constexpr (kKind == Multipliers::kEach) {
      return {hn::LoadU(kF32, multipliers_ + col), hn::LoadU(kF32, multipliers_ + col + kLanes)};
    } else {
      const float* at = multipliers_ + (col >> shift_);
      F32s both = hn::Set(kF32, at[0]);
      if constexpr (kKind == Multipliers::kTwo) {
        both = hn::IfThenElse(hn::FirstN(kF32, kLanes / 2), both, hn::Set(kF32, at[1]));
      }
      return {both, both};
    }
  }

  /// The low byte of each lane is the unsigned code plus `code_offset_`.
  [[nodiscard]] HWY_INLINE U32s round(F32s magnitude, [[maybe_unused]] U32s random) const {
    const F32s clamped = hn::BitCast(kF32, hn::Min(hn::BitCast(kU32, magnitude), max_));
    const U32s at_least_normal = hn::BitCast(kU32, hn::Max(hn::BitCast(kI32, clamped), min_normal_));
    if constexpr (kStochastic) {
      const U32s binade = hn::And(at_least_normal, hn::Set(kU32, numerics::kInfBits));
      const F32s steps = hn::Mul(clamped, hn::BitCast(kF32, hn::Sub(reciprocal_, binade)));
      const F32s noise = hn::ConvertTo(kF32, hn::BitCast(kI32, random));
      const I32s whole_steps = hn::ConvertInRangeTo(kI32, hn::MulAdd(noise, hn::Set(kF32, 0x1p-8F), steps));
      return hn::Add(hn::BitCast(kU32, whole_steps), hn::Shr(binade, to_code_exponent_));
    } else {
      const U32s anchor = hn::Mul(hn::ShiftRight<23>(at_least_normal), anchor_step_);
      return hn::BitCast(kU32, hn::MulAdd(clamped, to_low_bits_, hn::BitCast(kF32, anchor)));
    }
  }

  template <class T>
  [[nodiscard]] HWY_INLINE U16s round_half(const T* x, Index col) const {
    const EvenOdd<F32s> magnitudes = load_magnitudes(x + col);
    const EvenOdd<F32s> factors = load_multipliers(col);
    const U32s random = kStochastic
                            ? hn::PromoteTo(kU32, hn::LoadU(kHalfU16, pointer_cast<const u16>(random_) + col / 2))
                            : hn::Zero(kU32);
    const U32s even = round(hn::Mul(magnitudes.even, factors.even), hn::And(random, hn::Set(kU32, 0xFF)));
    const U32s odd = round(hn::Mul(magnitudes.odd, factors.odd), hn::ShiftRight<8>(random));
    return hn::OddEven(hn::BitCast(kU16, hn::ShiftLeft<16>(odd)), hn::BitCast(kU16, even));
  }

  U32s max_;
  I32s min_normal_;
  U32s anchor_step_;
  F32s to_low_bits_;
  U32s reciprocal_;
  U32s to_code_exponent_;
  U8s code_offset_;
  const QuantizeTarget& target_;
  const float* all_multipliers_;
  const float* multipliers_ = nullptr;
  u32* random_;
  int shift_;
};

/// The same codes for bfloat16 under power-of-two multipliers, where scaling only moves the exponent and all the work
/// fits 16-bit lanes. It needs a 16-bit variable shift that gives 0 past 15, which AVX-512 has.
template <bool kPerColumn>
class ShiftRounder {
 public:
  static constexpr bool kAvailable = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

  ShiftRounder(const QuantizeTarget& target, const TileWorkspace& workspace)
      : ShiftRounder(numerics::spec(target.q.scheme.format), target.q.col_shift, workspace) {}

  /// Turns each multiplier into the bfloat16 input that it takes to the format's smallest normal value. Fails if a
  /// block is poisoned, or so tiny that subnormal inputs count.
  static bool arrange(Format format, Index count, const TileWorkspace& workspace) {
    const U32s largest = hn::Set(kU32, numerics::to_bits(0x1p100F));
    const U32s top = hn::Set(kU32, (numerics::spec(format).min_exponent_field() + 127) << 23);
    auto usable = hn::FirstN(kU32, kLanes);
    for (Index i = 0; i < count; i += kLanes) {
      const U32s multiplier = hn::BitCast(kU32, hn::LoadU(kF32, workspace.multipliers + i));
      const auto all_zero = hn::Eq(hn::BitCast(kU32, hn::LoadU(kF32, workspace.amax + i)), hn::Zero(kU32));
      usable = hn::And(usable, hn::Or(all_zero, hn::Lt(hn::Sub(multiplier, hn::Set(kU32, 1U << 23)), largest)));
      const U32s threshold = hn::Sub(top, hn::Min(multiplier, largest));
      const U32s low = hn::ShiftRight<16>(threshold);
      if constexpr (kPerColumn) {
        hn::StoreU(hn::TruncateTo(kHalfU16, low), kHalfU16, pointer_cast<u16>(workspace.thresholds) + i);
      } else {
        hn::StoreU(hn::Or(threshold, low), kU32, pointer_cast<u32>(workspace.thresholds) + i);
      }
    }
    return hn::AllTrue(kU32, usable);
  }

  HWY_INLINE void start_row(Region /*row*/, Index first_block) {
    thresholds_ = all_thresholds_ + first_block * (kPerColumn ? 1 : 2);
  }

  [[nodiscard]] HWY_INLINE U8s codes(const BFloat16* x, Index col) const {
    const U8s low = fixed_point(x, col);
    const U8s high = fixed_point(x, col + 2 * kLanes);
    const U8s whole = hn::ConcatOdd(kU8, high, low);
    const U8s one = hn::Set(kU8, 1);
    const auto rounds_up = hn::Gt(hn::OrAnd(hn::ConcatEven(kU8, high, low), whole, one), hn::Set(kU8, 0x80));
    return hn::Min(hn::MaskedAddOr(whole, rounds_up, whole, one), max_code_);
  }

 private:
  ShiftRounder(const numerics::FormatSpec& f, int shift, const TileWorkspace& workspace)
      : to_top_byte_(hn::Set(kU16, 2 << f.mantissa_bits)),
        max_code_(hn::Set(kU8, numerics::saturate(f, f.max))),
        all_thresholds_(pointer_cast<const u16>(workspace.thresholds)),
        shift_(shift) {}

  /// The unsigned code before rounding, with 8 bits of fraction.
  [[nodiscard]] HWY_INLINE U8s fixed_point(const BFloat16* x, Index col) const {
    const U16s bits = hn::LoadU(kU16, pointer_cast<const u16>(x) + col);
    const U16s threshold = kPerColumn
                               ? hn::LoadU(kU16, thresholds_ + col)
                               : hn::BitCast(kU16, hn::Set(kU32, pointer_cast<const u32>(thresholds_)[col >> shift_]));
    // Raises a subnormal into the first binade, rebases the exponent, and shifts it back down. The sign falls off.
    const U16s shortfall = hn::SaturatedSub(threshold, hn::And(bits, hn::Set(kU16, 0x7F80)));
    const U16s rebased = hn::Add(hn::Sub(bits, hn::Sub(threshold, hn::Set(kU16, 0x80))), shortfall);
    return hn::BitCast(kU8, hn::Shr(hn::Mul(rebased, to_top_byte_), hn::ShiftRight<7>(shortfall)));
  }

  U16s to_top_byte_;
  U8s max_code_;
  const u16* all_thresholds_;
  const u16* thresholds_ = nullptr;
  int shift_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
