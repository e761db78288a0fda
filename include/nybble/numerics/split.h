// Float32 values as sums of narrower parts, whose products are exact in float32.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble {

/// How a product treats its float32 operands. It is an order and not a permission: every device rounds alike.
enum class Precision : numerics::u8 {
  kFloat32,
  kTf32,        ///< each product is within 2^-10
  kBFloat16,    ///< 2^-7
  kBFloat16x3,  ///< 2^-15; what gfx950 calls TF32
  kTf32x3,      ///< 2^-21
  kBFloat16x6,  ///< 2^-24
};

namespace numerics {

NYBBLE_INLINE bool has_tf32_parts(Precision precision) {
  return precision == Precision::kTf32 || precision == Precision::kTf32x3;
}

NYBBLE_INLINE int part_count(Precision precision) {
  return precision == Precision::kBFloat16x6 ? 3 : (precision >= Precision::kBFloat16x3 ? 2 : 1);
}

/// The next part of `rest`. TF32 rounds ties away from zero, as CUDA's conversion does, and bfloat16 to even.
template <bool kTf32>
NYBBLE_INLINE float leading_part(float rest) {
  const u32 bits = to_bits(rest);
  const u32 rounded = kTf32 ? (bits + 0x1000U) & ~0x1FFFU : (bits + 0x7FFFU + ((bits >> 16) & 1U)) & ~0xFFFFU;
  return from_bits(magnitude_bits(rest) > kInfBits ? kNanBits : rounded);
}

/// The partial products to add up: the part that each takes from either operand, smallest product first.
struct Terms {
  static constexpr int kMost = 6;
  int count = 0;
  int a[kMost] = {};
  int w[kMost] = {};
};

/// Leaves out the products that are smaller than the last part.
NYBBLE_INLINE Terms terms_of(int a_parts, int w_parts) {
  Terms terms;
  for (int order = larger(a_parts, w_parts) - 1; order >= 0; --order) {
    for (int a = larger(order - w_parts + 1, 0); a <= order && a < a_parts; ++a) {
      terms.a[terms.count] = a;
      terms.w[terms.count++] = order - a;
    }
  }
  return terms;
}

}  // namespace numerics
}  // namespace nybble
