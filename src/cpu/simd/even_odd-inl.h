// Values as their even and their odd elements. Bfloat16 splits that way with no shuffle, and merges back likewise.
#if defined(NYBBLE_EVEN_ODD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_EVEN_ODD_INL_H
#undef NYBBLE_EVEN_ODD_INL_H
#else
#define NYBBLE_EVEN_ODD_INL_H
#endif

#include "cpu/simd/pairs-inl.h"
#include "cpu/simd/shuffles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// `kPair` neighbouring values.
struct EvenOdd {
  F32s even;
  F32s odd;
};

HWY_INLINE EvenOdd load_even_odd(const float* x) {
  const F32s low = hn::LoadU(kF32, x);
  const F32s high = hn::LoadU(kF32, x + kLanes);
  return {hn::ConcatEven(kF32, high, low), hn::ConcatOdd(kF32, high, low)};
}

HWY_INLINE EvenOdd split_bfloat16(U32s pairs) {
  return {hn::BitCast(kF32, hn::ShiftLeft<16>(pairs)), hn::BitCast(kF32, hn::And(pairs, hn::Set(kU32, 0xFFFF0000U)))};
}

HWY_INLINE EvenOdd load_even_odd(const BFloat16* x) {
  return split_bfloat16(hn::BitCast(kU32, hn::LoadU(kU16, pointer_cast<const u16>(x))));
}

HWY_INLINE EvenOdd load_magnitudes(const float* x) {
  const auto [even, odd] = load_even_odd(x);
  return {hn::Abs(even), hn::Abs(odd)};
}

HWY_INLINE EvenOdd load_magnitudes(const BFloat16* x) {
  return split_bfloat16(hn::BitCast(kU32, hn::And(hn::LoadU(kU16, pointer_cast<const u16>(x)), hn::Set(kU16, 0x7FFF))));
}

/// The high or the low 16 bits of each value, in the order of the values.
template <bool kHigh, class V>
HWY_INLINE U16s merge_halves(V even, V odd) {
  if constexpr (kPermutesWords) {
    const U16s lane = hn::Iota(kU16, 0);
    const U16s from = hn::OddEven(hn::Add(lane, hn::Set(kU16, kPair - 1)), lane);
    return hn::TwoTablesLookupLanes(kU16, hn::BitCast(kU16, even), hn::BitCast(kU16, odd),
                                    hn::IndicesFromVec(kU16, hn::Add(from, hn::Set(kU16, kHigh ? 1 : 0))));
  } else {
    return kHigh ? hn::OddEven(hn::BitCast(kU16, odd), hn::BitCast(kU16, hn::ShiftRight<16>(hn::BitCast(kU32, even))))
                 : hn::OddEven(hn::BitCast(kU16, hn::ShiftLeft<16>(hn::BitCast(kU32, odd))), hn::BitCast(kU16, even));
  }
}

/// `numerics::to_bfloat16` of two vectors. `merge(high, a, b)` gives their high or low 16 bits, in the order wanted.
template <class Merge>
HWY_INLINE U16s round_and_merge(F32s a, F32s b, const Merge& merge) {
  if (HWY_UNLIKELY(!hn::AllFalse(kF32, hn::IsEitherNaN(a, b)))) {
    const F32s nan = hn::BitCast(kF32, hn::Set(kU32, numerics::kNanBits));
    a = hn::IfThenElse(hn::IsNaN(a), nan, a);
    b = hn::IfThenElse(hn::IsNaN(b), nan, b);
  }
  if constexpr (kPermutesWords) {
    const U16s high = merge(std::true_type(), a, b);
    const U16s one = hn::Set(kU16, 1);
    const auto up = hn::Gt(hn::OrAnd(merge(std::false_type(), a, b), high, one), hn::Set(kU16, 0x8000));
    return hn::MaskedAddOr(high, up, high, one);
  } else {
    const auto rounded = [](F32s v) NYBBLE_LAMBDA {
      const U32s bits = hn::BitCast(kU32, v);
      return hn::BitCast(kF32, bits + hn::Set(kU32, 0x7FFF) + hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1)));
    };
    return merge(std::true_type(), rounded(a), rounded(b));
  }
}

HWY_INLINE U16s round_to_bfloat16(Pair x) {
  return round_and_merge(x.low, x.high, [](auto high, F32s a, F32s b) NYBBLE_LAMBDA {
    return high ? hn::ConcatOdd(kU16, hn::BitCast(kU16, b), hn::BitCast(kU16, a))
                : hn::ConcatEven(kU16, hn::BitCast(kU16, b), hn::BitCast(kU16, a));
  });
}

HWY_INLINE void store_rounded(EvenOdd x, BFloat16* out) {
  const auto merge = [](auto high, F32s a, F32s b) NYBBLE_LAMBDA { return merge_halves<decltype(high)::value>(a, b); };
  hn::StoreU(round_and_merge(x.even, x.odd, merge), kU16, pointer_cast<u16>(out));
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
