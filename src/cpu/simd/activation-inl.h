// numerics/activation.h on vectors: `activate<A>(x)`, `activation_slope<A>(x)`, `exponential(x)` and `exponential2(x)`.
#if defined(NYBBLE_ACTIVATION_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ACTIVATION_INL_H
#undef NYBBLE_ACTIVATION_INL_H
#else
#define NYBBLE_ACTIVATION_INL_H
#endif

#include "cpu/simd/vectors-inl.h"
#include "nybble/numerics/activation.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

using Real = F32s;

HWY_INLINE F32s splat(float x) { return hn::Set(kF32, x); }
HWY_INLINE F32s mul_add(F32s a, F32s b, F32s c) { return hn::MulAdd(a, b, c); }
HWY_INLINE F32s absolute(F32s x) { return hn::Abs(x); }
HWY_INLINE F32s quotient(F32s a, F32s b) { return hn::Div(a, b); }
HWY_INLINE F32s select(hn::Mask<hn::ScalableTag<float>> mask, F32s yes, F32s no) {
  return hn::IfThenElse(mask, yes, no);
}

// The two clamps keep a NaN. So do x86's maximum and minimum, if it is their second operand.
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
HWY_INLINE F32s at_least(F32s x, float bound) { return hn::Max(splat(bound), x); }
HWY_INLINE F32s at_most(F32s x, float bound) { return hn::Min(splat(bound), x); }
#else
HWY_INLINE F32s at_least(F32s x, float bound) { return select(x < splat(bound), splat(bound), x); }
HWY_INLINE F32s at_most(F32s x, float bound) { return select(splat(bound) < x, splat(bound), x); }
#endif

HWY_INLINE F32s exponential2_of_fraction(F32s fraction) {
  F32s series = splat(numerics::kExp2Series[0]);
#pragma GCC unroll 8
  for (std::size_t i = 1; i < std::size(numerics::kExp2Series); ++i) {
    series = mul_add(series, fraction, splat(numerics::kExp2Series[i]));
  }
  return series;
}

/// 2^x. Results below 2^-126 may be 0.
HWY_INLINE F32s exponential2(F32s x) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  // Both instructions take the floor themselves, and get the infinities right.
  const F32s fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  return {_mm512_maskz_scalef_ps(0xFFFF, exponential2_of_fraction(fraction).raw, x.raw)};
#else
  x = at_most(at_least(x, -127), 128);  // where the exponent field means 0 and Inf
  const F32s whole = hn::Floor(x);
  const U32s field = hn::ShiftLeft<23>(hn::BitCast(kU32, whole + splat(0x1p23F + 127)));
  return exponential2_of_fraction(x - whole) * hn::BitCast(kF32, field);
#endif
}

#define NYBBLE_REAL_FUNCTION HWY_INLINE
#include "nybble/numerics/activation_formulas.h"
#undef NYBBLE_REAL_FUNCTION

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
