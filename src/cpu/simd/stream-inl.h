// Stores for a result that may be too large to stay in cache.
#if defined(NYBBLE_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_STREAM_INL_H
#undef NYBBLE_STREAM_INL_H
#else
#define NYBBLE_STREAM_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

inline constexpr Index kCacheLine = 64;

/// Whether a contiguous result is large enough that reading its memory into the cache, only to evict it, is a loss.
HWY_INLINE bool outgrows_cache(const Matrix& out) {
  return out.rows * out.cols * size_of(out.dtype) >= Index{12} << 20;
}

/// Stores two vectors of floats as `T`. With `streaming` they bypass the cache, and `out` must be aligned to a vector.
template <class T>
HWY_INLINE void store_pair(F32s low, F32s high, T* out, bool streaming) {
  const auto store = [&](auto bytes, u8* to) HWY_ATTR {
    streaming ? hn::Stream(hn::BitCast(kU8, bytes), kU8, to) : hn::StoreU(hn::BitCast(kU8, bytes), kU8, to);
  };
  if constexpr (hwy::IsSame<T, float>()) {
    store(low, pointer_cast<u8>(out));
    store(high, pointer_cast<u8>(out + kLanes));
  } else {
    store(hn::Combine(kU16, hn::BitCast(kHalfU16, narrow<T>(high)), hn::BitCast(kHalfU16, narrow<T>(low))),
          pointer_cast<u8>(out));
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
