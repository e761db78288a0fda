// Vector types, conversions between element types, and the transposition of a square of vectors.
#if defined(NYBBLE_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_VECTORS_INL_H
#undef NYBBLE_VECTORS_INL_H
#else
#define NYBBLE_VECTORS_INL_H
#endif

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include <bit>
#include <cstring>

#include "core/matrix.h"

// Lets GCC vectorise the next loop without checking for overlap. Clang's own form warns wherever it then does not.
#ifdef __clang__
#define NYBBLE_INDEPENDENT_ITERATIONS
#else
#define NYBBLE_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using numerics::u16;
using numerics::u32;
using numerics::u8;
using BFloat16 = hwy::bfloat16_t;
using Float16 = hwy::float16_t;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<u32> kU32;
inline constexpr hn::ScalableTag<std::int32_t> kI32;
inline constexpr hn::ScalableTag<u16> kU16;
inline constexpr hn::ScalableTag<std::int16_t> kI16;
inline constexpr hn::ScalableTag<u8> kU8;
inline constexpr hn::ScalableTag<std::int8_t> kI8;
inline constexpr hn::Half<hn::ScalableTag<u16>> kHalfU16;
inline constexpr hn::Half<hn::ScalableTag<u8>> kHalfU8;
inline constexpr hn::Rebind<u8, hn::ScalableTag<u32>> kQuarterU8;

using F32s = hn::Vec<hn::ScalableTag<float>>;
using U32s = hn::Vec<hn::ScalableTag<u32>>;
using I32s = hn::Vec<hn::ScalableTag<std::int32_t>>;
using U16s = hn::Vec<hn::ScalableTag<u16>>;
using U8s = hn::Vec<hn::ScalableTag<u8>>;

/// 32-bit lanes in a vector. Every compiled target has a fixed width, from 4 to 16.
inline constexpr Index kLanes = HWY_MAX_BYTES / 4;
inline constexpr int kLaneBits = std::countr_zero(std::size_t{kLanes});
/// The elements behind one vector of byte codes.
inline constexpr Index kChunk = 4 * kLanes;

template <class To, class From>
HWY_INLINE To* pointer_cast(From* pointer) {
  return reinterpret_cast<To*>(pointer);  // NOLINT(cppcoreguidelines-pro-type-reinterpret-cast)
}

/// Calls `body` with a null pointer to the C++ type of `dtype`.
template <class Body>
HWY_INLINE void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) {
    body(static_cast<float*>(nullptr));
  } else if (dtype == DType::kBFloat16) {
    body(static_cast<BFloat16*>(nullptr));
  } else {
    body(static_cast<Float16*>(nullptr));
  }
}

template <class T>
HWY_INLINE F32s widen(hn::Vec<hn::Rebind<T, hn::ScalableTag<float>>> v) {
  if constexpr (hwy::IsSame<T, float>()) {
    return v;
  } else if constexpr (hwy::IsSame<T, Float16>() && (HWY_TARGET == HWY_SSE2 || HWY_TARGET == HWY_EMU128)) {
    // Highway's emulation makes the top exponent finite.
    const U32s bits = hn::PromoteTo(kU32, hn::BitCast(kHalfU16, v));
    const auto special = hn::Eq(hn::And(bits, hn::Set(kU32, 0x7C00)), hn::Set(kU32, 0x7C00));
    const U32s exponent = hn::IfThenElseZero(special, hn::Set(kU32, numerics::kInfBits));
    return hn::Or(hn::PromoteTo(kF32, v), hn::BitCast(kF32, exponent));
  } else {
    return hn::PromoteTo(kF32, v);
  }
}

template <class T>
HWY_INLINE F32s load_floats(const T* x) {
  return widen<T>(hn::LoadU(hn::Rebind<T, hn::ScalableTag<float>>(), x));
}

/// Reads at most `count` elements, which may be 0 or less, and pads with zeros.
template <class T>
HWY_INLINE F32s load_floats(const T* x, Index count) {
  if (HWY_LIKELY(count >= kLanes)) {
    return load_floats(x);
  }
  return widen<T>(hn::LoadN(hn::Rebind<T, hn::ScalableTag<float>>(), x, std::max<Index>(count, 0)));
}

/// Rounds to nearest even in software, because the hardware's bfloat16 conversion flushes subnormals.
template <class T>
HWY_INLINE auto narrow(F32s v) {
  const hn::Rebind<T, hn::ScalableTag<float>> tag;
  if constexpr (hwy::IsSame<T, float>()) {
    return v;
  } else if constexpr (hwy::IsSame<T, BFloat16>()) {
    const U32s bits = hn::BitCast(kU32, v);
    const U32s odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
    const U32s rounded = hn::IfThenElse(hn::RebindMask(kU32, hn::IsNaN(v)), hn::Set(kU32, numerics::kNanBits),
                                        hn::Add(hn::Add(bits, hn::Set(kU32, 0x7FFF)), odd));
    return hn::BitCast(tag, hn::TruncateTo(kHalfU16, hn::ShiftRight<16>(rounded)));
  } else {
    return hn::DemoteTo(tag, v);
  }
}

/// Writes at most `count` lanes of `v`. `count` is positive.
template <class D>
HWY_INLINE void store_up_to(hn::Vec<D> v, D tag, hn::TFromD<D>* out, Index count) {
  if (HWY_LIKELY(count >= static_cast<Index>(hn::MaxLanes(tag)))) {
    hn::StoreU(v, tag, out);
  } else {
    hn::StoreN(v, tag, out, count);
  }
}

template <class T>
HWY_INLINE void store_floats(F32s v, T* out, Index count) {
  store_up_to(narrow<T>(v), hn::Rebind<T, hn::ScalableTag<float>>(), out, count);
}

/// Converts `count` floats to `dtype`. `values` can be read up to a whole vector.
inline void write_row(const float* values, Index count, DType dtype, void* out) {
  with_element_type(dtype, [&]<class T>(T*) HWY_ATTR {
    for (Index i = 0; i < count; i += kLanes) {
      store_floats(hn::LoadU(kF32, values + i), static_cast<T*>(out) + i, count - i);
    }
  });
}

/// Transposes `kLanes` vectors in place. A perfect shuffle, repeated once for each bit of the lane index.
HWY_INLINE void transpose_square(U32s* HWY_RESTRICT rows) {
#pragma GCC unroll 4
  for (int round = 0; round < kLaneBits; ++round) {
    U32s shuffled[kLanes];
#pragma GCC unroll 8
    for (Index i = 0; i < kLanes / 2; ++i) {
      shuffled[2 * i] = hn::InterleaveWholeLower(kU32, rows[i], rows[i + kLanes / 2]);
      shuffled[2 * i + 1] = hn::InterleaveWholeUpper(kU32, rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < kLanes; ++i) {
      rows[i] = shuffled[i];
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
