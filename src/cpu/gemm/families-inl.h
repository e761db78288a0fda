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

/// Takes int8, and E2M1, since twice its values are integers from -12 to 12. The instructions want their first operand
/// unsigned, so it gets an offset that the sum starts by cancelling.
struct Int8Family {
  using Sum = I32s;
  static constexpr Index kPanels = 2;
  /// How many doublings of E2M1 fit: in a byte or, without VNNI, in the 16-bit sum of two products.
  static constexpr int kMaxFold = kHasDotProducts ? 3 : 2;
  static constexpr u8 kE2M1Offset = 12 << kMaxFold;

  static constexpr u8 offset(bool is_e2m1) { return is_e2m1 ? kE2M1Offset : 128; }
  /// What the integer 1 stands for.
  static constexpr float unit(Format format) { return format == Format::kE2M1 ? 0x1p-1F : 0x1p-6F; }

  /// The integers of E2M1 codes, one a byte, plus `kOffset`.
  template <u8 kOffset>
  static HWY_INLINE U8s e2m1_plus(U8s codes) {
    HWY_ALIGN static constexpr std::int8_t kValues[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return hn::TableLookupBytes(hn::Add(hn::BitCast(kU8, hn::LoadDup128(kI8, kValues)), hn::Set(kU8, kOffset)), codes);
  }

  /// A float32 whose last bit is worth `scale`, a power of two. Integers that are added to its bits are thereby
  /// converted and scaled, and one subtraction gives their sum, exactly if it is within 2^22. That spares the
  /// multiplier.
  static HWY_INLINE F32s origin(F32s scale) { return hn::Mul(scale, hn::Set(kF32, 0x1.8p23F)); }
  static HWY_INLINE F32s above(F32s origin, Sum sum) { return hn::Sub(hn::BitCast(kF32, sum), origin); }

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
