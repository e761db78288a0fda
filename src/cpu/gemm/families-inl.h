// The three multiply-add instructions, and the register tile that each target has room for.
#if defined(NYBBLE_FAMILIES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_FAMILIES_INL_H
#undef NYBBLE_FAMILIES_INL_H
#else
#define NYBBLE_FAMILIES_INL_H
#endif

#include "cpu/gemm/job.h"
#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

inline constexpr bool kHasDotProducts = HWY_TARGET == HWY_AVX3_ZEN4;
inline constexpr bool kHasInt8 = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2;

inline constexpr Index kVectorBytes = HWY_MAX_BYTES;
inline constexpr Index kTileRows = kLanes == 16 ? 8 : 4;
inline constexpr Index kTilePanels = HWY_ARCH_ARM_A64 ? 6 : (HWY_TARGET <= HWY_AVX2 ? 3 : 2);

struct Float32Family {
  using Sum = F32s;
  static constexpr Index kPanels = kTilePanels;

  static HWY_INLINE Sum add_products(U32s a, U32s w, Sum sum) {
    return hn::MulAdd(hn::BitCast(kF32, a), hn::BitCast(kF32, w), sum);
  }
  static HWY_INLINE F32s to_float(Sum sum) { return sum; }
};

struct BFloat16Family : Float32Family {
  // In assembly, because GCC copies each accumulator around the intrinsic.
  static HWY_INLINE Sum add_products([[maybe_unused]] U32s a, [[maybe_unused]] U32s w, Sum sum) {
#if HWY_TARGET == HWY_AVX3_ZEN4
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(w.raw));
#endif
    return sum;
  }

  /// For a word that is used once, and so is best broadcast by the instruction itself.
  static HWY_INLINE Sum add_broadcast_products([[maybe_unused]] const u32& a, [[maybe_unused]] U32s w, Sum sum) {
#if HWY_TARGET == HWY_AVX3_ZEN4
    asm("vdpbf16ps %1%{1to16%}, %2, %0" : "+v"(sum.raw) : "m"(a), "v"(w.raw));
#endif
    return sum;
  }
};

/// Twice an E2M1 value is an integer from -12 to 12. `a` is offset to be unsigned, as the instructions want.
struct Int8Family {
  using Sum = I32s;
  static constexpr Index kPanels = kLanes == 16 ? 3 : 2;
  /// How many doublings fit: in a byte or, without VNNI, in the 16-bit sum of two products.
  static constexpr int kMaxFold = kHasDotProducts ? 3 : 2;
  static constexpr u8 kOffset = 12 << kMaxFold;

  static HWY_INLINE Sum add_products(U32s a, U32s w, Sum sum) {
#if HWY_TARGET == HWY_AVX3_ZEN4
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(w.raw));
    return sum;
#else
    const auto pairs = hn::SatWidenMulPairwiseAdd(kI16, hn::BitCast(kU8, a), hn::BitCast(kI8, w));
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kI32, pairs, hn::Set(kI16, 1)));
#endif
  }
  static HWY_INLINE F32s to_float(Sum sum) { return hn::ConvertTo(kF32, sum); }
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
