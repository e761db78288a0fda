// The block quantizer's steps, for one thread that holds one block: its amax, a scale rule, and its codes.
// nybble's own rules are in numerics/scale_rules.h.
#pragma once

#include "nybble/numerics/scalars.h"
#include "nybble/numerics/scale_rules.h"

namespace nybble {

using numerics::BlockScale;

/// The exponent bits, mantissa bits and largest value of a narrow type such as `E2M1`.
template <class Narrow>
NYBBLE_INLINE numerics::FormatSpec spec_of() {
  return numerics::spec(Narrow::Codec::kFormat);
}

/// The largest magnitude, or NaN if there is one.
template <int kCount>
NYBBLE_INLINE float block_amax(const float (&values)[kCount]) {
  numerics::u32 largest = 0;
  NYBBLE_UNROLL
  for (const float value : values) {
    largest = numerics::larger(largest, numerics::magnitude_bits(value));
  }
  return numerics::from_bits(largest);
}

/// The rule of an MX scheme. `mxfp4` is `mx_scale<E2M1>`.
template <class Narrow, ScaleRule kRule = ScaleRule::kUp>
NYBBLE_INLINE BlockScale mx_scale(float amax) {
  return numerics::MxRule<kRule>{spec_of<Narrow>()}(amax);
}

/// For a rule of one's own: the scale `stored`, such as an `E8M0` or a float, or NaN unless `amax` is finite.
template <class Stored>
NYBBLE_INLINE BlockScale block_scale(Stored stored, float amax) {
  const float multiplier = numerics::smaller(1 / static_cast<float>(stored), numerics::kFloat32Max);
  if constexpr (__is_class(Stored)) {
    const Stored nan = numerics::from_bits(numerics::kNanBits);
    return numerics::unless_poisoned({multiplier, stored.bits}, amax, nan.bits);
  } else {
    return numerics::unless_poisoned({multiplier, numerics::to_bits(stored)}, amax, numerics::kNanBits);
  }
}

/// The code of one element of a block.
template <class Narrow>
NYBBLE_INLINE Narrow encode_scaled(float value, BlockScale scale) {
  return Narrow::from_bits(numerics::saturate(spec_of<Narrow>(), value * scale.multiplier));
}

/// The sum of the squared errors that `scale` would make, for rules that try several.
template <class Narrow, int kCount>
NYBBLE_INLINE float block_error(const float (&values)[kCount], BlockScale scale) {
  float sum = 0;
  for (const float value : values) {
    const float error = encode_scaled<Narrow>(value, scale) / scale.multiplier - value;
    sum += error * error;
  }
  return sum;
}

}  // namespace nybble
