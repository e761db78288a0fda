// Runs of block scales to float32, a vector at a time.
#if defined(NYBBLE_GEMM_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_GEMM_SCALES_INL_H
#undef NYBBLE_GEMM_SCALES_INL_H
#else
#define NYBBLE_GEMM_SCALES_INL_H
#endif

#include "cpu/simd/decode-inl.h"
#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

class ScaleRuns {
 public:
  explicit ScaleRuns(const QuantizedMatrix& q)
      : scales_(q.scales),
        format_(q.scheme.scale_format),
        decoder_(format_ == Format::kE4M3Fnuz ? Format::kE4M3Fnuz : Format::kE4M3) {}

  /// Writes `count` scales from index `first` on, times `factor`, and then up to two vectors of no meaning.
  HWY_INLINE void read(Index first, Index count, float factor, float* HWY_RESTRICT out) const {
    const u8* codes = pointer_cast<const u8>(scales_) + first;
    const auto put = [&](F32s scales, float times, Index i)
                         NYBBLE_LAMBDA { hn::StoreU(hn::Mul(scales, hn::Set(kF32, times)), kF32, out + i); };
    if (!format_) {
      for (Index i = 0; i < count; i += kLanes) {
        put(load_floats(pointer_cast<const float>(scales_) + first + i, count - i), factor, i);
      }
    } else if (format_ == Format::kE8M0) {
      for (Index i = 0; i < count; i += kLanes) {
        __builtin_prefetch(codes + i + 4096);
        const auto bytes =
            i + kLanes <= count ? hn::LoadU(kQuarterU8, codes + i) : hn::LoadN(kQuarterU8, codes + i, count - i);
        // Code 0 is half the smallest normal number, and 255 a NaN.
        const U32s bits = hn::Max(hn::ShiftLeft<23>(hn::PromoteTo(kU32, bytes)), hn::Set(kU32, 0x00400000));
        const auto is_nan = hn::Eq(bits, hn::Set(kU32, numerics::kInfBits));
        put(hn::BitCast(kF32, hn::IfThenElse(is_nan, hn::Set(kU32, numerics::kNanBits), bits)), factor, i);
      }
    } else {
      for (Index i = 0; i < count; i += kPair) {
        __builtin_prefetch(codes + i + 4096);
        Pair scales;
        decoder_(i + kPair <= count ? hn::LoadU(kHalfU8, codes + i) : hn::LoadN(kHalfU8, codes + i, count - i),
                 scales.low, scales.high);
        put(scales.low, factor * decoder_.bias_factor(), i);
        put(scales.high, factor * decoder_.bias_factor(), i + kLanes);
      }
    }
  }

 private:
  const std::byte* scales_;
  std::optional<Format> format_;
  VectorDecoder decoder_;
};

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
