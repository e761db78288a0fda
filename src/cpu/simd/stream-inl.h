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
  return out.rows * out.cols * size_of(out.dtype) >= Index{24} << 20;
}

/// With `streaming` they bypass the cache, and `out` must be aligned to a vector.
HWY_INLINE void store_bytes(U8s bytes, void* out, bool streaming) {
  streaming ? hn::Stream(bytes, kU8, static_cast<u8*>(out)) : hn::StoreU(bytes, kU8, static_cast<u8*>(out));
}

/// The same for two vectors of floats, rounded to `T`.
template <class T>
HWY_INLINE void store_pair(F32s low, F32s high, T* out, bool streaming) {
  if constexpr (hwy::IsSame<T, float>()) {
    store_bytes(hn::BitCast(kU8, low), out, streaming);
    store_bytes(hn::BitCast(kU8, high), out + kLanes, streaming);
  } else {
    const U16s both = hn::Combine(kU16, hn::BitCast(kHalfU16, narrow<T>(high)), hn::BitCast(kHalfU16, narrow<T>(low)));
    store_bytes(hn::BitCast(kU8, both), out, streaming);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
