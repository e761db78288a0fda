// Stores for a result that may be too large to stay in cache.
#if defined(NYBBLE_STREAM_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_STREAM_INL_H
#undef NYBBLE_STREAM_INL_H
#else
#define NYBBLE_STREAM_INL_H
#endif

#include "cpu/simd/pairs-inl.h"
#include "cpu/streaming.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// With `streaming` they bypass the cache, and `out` must be aligned to a vector.
HWY_INLINE void store_bytes(U8s bytes, void* out, bool streaming) {
  streaming ? hn::Stream(bytes, kU8, static_cast<u8*>(out)) : hn::StoreU(bytes, kU8, static_cast<u8*>(out));
}

/// The same for values, as `store_pair` rounds them.
template <class T>
HWY_INLINE void stream_pair(Pair values, T* out, bool streaming) {
  HWY_ALIGN T rounded[kPair];
  store_pair(values, rounded);
#pragma GCC unroll 2
  for (Index i = 0; i < kPair; i += kChunk / Index{sizeof(T)}) {
    store_bytes(hn::Load(kU8, pointer_cast<const u8>(rounded + i)), out + i, streaming);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
