// Codes of a byte each, for any format. A rounder turns `kChunk` elements of a row into a vector of codes: the vector
// form of `numerics::saturate` or `saturate_stochastically`.
#if defined(NYBBLE_ROUNDERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ROUNDERS_INL_H
#undef NYBBLE_ROUNDERS_INL_H
#else
#define NYBBLE_ROUNDERS_INL_H
#endif

#include "cpu/quantize/factors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

class Signs {
 public:
  explicit Signs(const numerics::FormatSpec& f)
      : bit_(hn::Set(kU8, f.sign_bit())),
        shift_(8 - f.bits()),
        is_plain_(f.sign_bit() == 0x80 && numerics::saturate(f, -0.0F) != 0),
        zero_has_sign_(numerics::saturate(f, -0.0F) != 0),
        is_integer_(f.is_integer()) {}

  /// Gives unsigned codes the signs of `x`.
  template <class T>
  [[nodiscard]] HWY_INLINE U8s operator()(U8s codes, const T* x) const {
    const U8s tops = hn::ConcatOdd(kU8, hn::BitCast(kU8, load_tops(x + kPair)), hn::BitCast(kU8, load_tops(x)));
    if (HWY_LIKELY(is_plain_)) {
      return hn::OrAnd(codes, tops, bit_);
    }
    const U8s signs = hn::BitCast(kU8, hn::ShiftRightSame(hn::BitCast(kU16, tops), shift_));
    if (is_integer_) {
      return hn::MaskedSubOr(codes, hn::TestBit(signs, bit_), hn::Zero(kU8), codes);
    }
    return hn::OrAnd(codes, zero_has_sign_ ? signs : hn::IfThenZeroElse(hn::Eq(codes, hn::Zero(kU8)), signs), bit_);
  }

 private:
  U8s bit_;
  int shift_;
  bool is_plain_;
  bool zero_has_sign_;
  bool is_integer_;
};

/// Lets the float adder round, for any input and multiplier.
template <Scales kKind, bool kIsStochastic>
class FloatRounder {
 public:
  using Factors = Multipliers<kKind>;
  static constexpr bool kStochastic = kIsStochastic;

  explicit FloatRounder(const numerics::FormatSpec& f)
      : max_(hn::Set(kU32, numerics::to_bits(f.max))),
        min_normal_(hn::Set(kI32, static_cast<int>(f.min_exponent_field() << 23))),
        anchor_step_(hn::Set(kU32, (1U << 23) + (1U << f.mantissa_bits))),
        to_low_bits_(hn::Set(kF32, numerics::power_of_two(f.mantissa_bits - 23))),
        reciprocal_(hn::Set(kU32, (254U + f.mantissa_bits) << 23)),
        to_code_exponent_(hn::Set(kU32, 23 - f.mantissa_bits)),
        code_offset_(hn::Set(kU8, static_cast<u8>(f.min_exponent_field() << f.mantissa_bits))),
        with_signs_(f) {}

  template <class T>
  [[nodiscard]] HWY_INLINE U8s operator()(const ScaledRow<T, Factors>& row, Index col) const {
    const U8s codes = hn::OrderedTruncate2To(kU8, round_half(row, col), round_half(row, col + kPair));
    return with_signs_(hn::Sub(codes, code_offset_), row.x + col);
  }

 private:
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
  [[nodiscard]] HWY_INLINE U16s round_half(const ScaledRow<T, Factors>& row, Index col) const {
    const auto [even, odd] = row.factors(load_magnitudes(row.x + col), col);
    const U32s random = kStochastic
                            ? hn::PromoteTo(kU32, hn::LoadU(kHalfU16, pointer_cast<const u16>(row.random + col)))
                            : hn::Zero(kU32);
    return merge_halves<false>(round(even, hn::And(random, hn::Set(kU32, 0xFF))),
                               round(odd, hn::ShiftRight<8>(random)));
  }

  U32s max_;
  I32s min_normal_;
  U32s anchor_step_;
  F32s to_low_bits_;
  U32s reciprocal_;
  U32s to_code_exponent_;
  U8s code_offset_;
  Signs with_signs_;
};

/// Rounds bfloat16 under power-of-two scales, by shifts.
template <bool kPerColumn>
class ShiftRounder {
 public:
  using Factors = Thresholds<kPerColumn>;
  static constexpr bool kStochastic = false;
  /// It needs a 16-bit variable shift that gives 0 past 15.
  static constexpr bool kAvailable = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;

  /// The smallest normal value.
  static u32 threshold(const numerics::FormatSpec& f) { return f.min_exponent_field() << 7; }

  explicit ShiftRounder(const numerics::FormatSpec& f)
      : to_top_byte_(hn::Set(kU16, 2 << f.mantissa_bits)),
        max_code_(hn::Set(kU8, numerics::saturate(f, f.max))),
        with_signs_(f) {}

  [[nodiscard]] HWY_INLINE U8s operator()(const ScaledRow<BFloat16, Factors>& row, Index col) const {
    const U8s low = fixed_point(load_tops(row.x + col), row.factors[col]);
    const U8s high = fixed_point(load_tops(row.x + col + kPair), row.factors[col + kPair]);
    const U8s whole = hn::ConcatOdd(kU8, high, low);
    const U8s one = hn::Set(kU8, 1);
    const auto rounds_up = hn::Gt(hn::OrAnd(hn::ConcatEven(kU8, high, low), whole, one), hn::Set(kU8, 0x80));
    return with_signs_(hn::Min(hn::MaskedAddOr(whole, rounds_up, whole, one), max_code_), row.x + col);
  }

 private:
  /// The unsigned code before rounding, with 8 bits of fraction.
  [[nodiscard]] HWY_INLINE U8s fixed_point(U16s bits, U16s threshold) const {
    // Raises a subnormal into the first binade, rebases the exponent, and shifts it back down. The sign falls off.
    const U16s exponent = hn::And(bits, hn::Set(kU16, 0x7F80));
    const U16s binade = hn::Min(threshold, exponent);
    const U16s rebased = hn::Sub(hn::Add(bits, hn::Set(kU16, 0x80)), binade);
    return hn::BitCast(kU8, hn::Shr(hn::Mul(rebased, to_top_byte_), hn::ShiftRight<7>(hn::Sub(threshold, binade))));
  }

  U16s to_top_byte_;
  U8s max_code_;
  Signs with_signs_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
