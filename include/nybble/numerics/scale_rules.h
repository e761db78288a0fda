// From a group's largest magnitude to its scale. The order of every operation is the reference implementation's,
// because any other order gives other bits. A group that holds an Inf or a NaN gets a NaN scale under every rule.
#pragma once

#include "nybble/numerics/codec.h"

namespace nybble {

enum class ScaleRule : numerics::u8 {
  kExact,         ///< float32: the amax lands on the format's largest value
  kPow2,          ///< the same, with the multiplier rounded down to a power of two
  kUp,            ///< E8M0, rounded up so that nothing clips (Transformer Engine)
  kFloor,         ///< E8M0, from the amax's exponent (OCP MX 1.0)
  kEven,          ///< E8M0, from the exponent of the amax once rounded (Quark, torchao)
  kNvfp4,         ///< an FP8 scale under a global amax (Transformer Engine)
  kNvfp4Torchao,  ///< an FP8 scale, never subnormal, under an optional global multiplier
};

/// How a global scale is stored. Each form rounds in its own way, so none is converted to another.
enum class GlobalForm : numerics::u8 { kAmax, kMultiplier, kDivisor };

namespace numerics {

struct BlockScale {
  float multiplier;  ///< applied to elements before they are cast
  u32 stored;        ///< the scale's code, or its float32 bits
};

/// Makes the scale NaN if `amax` is not finite. The multiplier is then 0, so that padding stays zero.
NYBBLE_INLINE BlockScale unless_poisoned(BlockScale scale, float amax, u32 stored_nan) {
  return {from_bits(is_finite(amax) ? to_bits(scale.multiplier) : 0), is_finite(amax) ? scale.stored : stored_nan};
}

struct Float32Rule {
  float element_max;
  float amax_floor;
  float largest_multiplier;  ///< stands in for a multiplier that overflows
  bool power_of_two;

  NYBBLE_INLINE BlockScale operator()(float amax) const {
    const float floored = larger(amax, amax_floor);
    const float ratio = element_max / floored;
    const u32 bits = to_bits(floored == 0 ? 1.0F : (is_finite(ratio) ? ratio : largest_multiplier));
    const u32 mask = power_of_two ? ~kMantissaMask : ~0U;
    const float multiplier = from_bits(larger(bits & mask, power_of_two ? 1U << 23 : 0U));
    return unless_poisoned({multiplier, to_bits(1 / multiplier)}, amax, kNanBits);
  }
};

template <ScaleRule kRule>
struct MxRule {
  FormatSpec element;

  NYBBLE_INLINE BlockScale operator()(float amax) const {
    const u32 code = scale_code(amax);
    return unless_poisoned({decode_e8m0(254 - code), code}, amax, kE8M0Nan);
  }

  [[nodiscard]] NYBBLE_INLINE u32 scale_code(float amax) const {
    if constexpr (kRule == ScaleRule::kUp) {
      return encode_e8m0(amax * (1 / element.max), ExponentRounding::kUp);
    } else {
      const u32 half_step = kRule == ScaleRule::kEven ? 1U << (22 - element.mantissa_bits) : 0;
      const int code = static_cast<int>((to_bits(amax) + half_step) >> 23) - element.max_exponent();
      return static_cast<u32>(smaller(larger(code, 0), 254));
    }
  }
};

/// Two levels: narrow block scales, which a global scale brings into range.
struct Nvfp4Rule {
  FormatSpec element;
  FormatSpec scale;
  float scale_max;

  /// The largest element times the largest scale: 2688 in NVFP4.
  [[nodiscard]] NYBBLE_INLINE float range() const { return scale_max * element.max; }

  [[nodiscard]] NYBBLE_INLINE float global_multiplier(float global_amax) const {
    return global_amax == 0 ? 1.0F : smaller(range() / global_amax, kFloat32Max);
  }

  [[nodiscard]] NYBBLE_INLINE BlockScale from_ideal(float ideal_scale, float global_amax) const {
    const u32 code = round_magnitude(scale, saturated_bits(scale, ideal_scale));
    const float multiplier = 1 / (decode_finite(scale, code) * (1 / global_multiplier(global_amax)));
    return unless_poisoned({smaller(multiplier, kFloat32Max), code}, global_amax, scale.nan_code());
  }

  NYBBLE_INLINE BlockScale operator()(float amax, float global_amax) const {
    const BlockScale block = from_ideal(amax * (global_multiplier(global_amax) * (1 / element.max)), global_amax);
    return unless_poisoned(block, amax, scale.nan_code());  // a calibrated `global_amax` has not seen this block
  }

  /// The two candidates of 4-over-6: `stretch` 1 puts the amax on 6, and 1.5 puts it on 4.
  [[nodiscard]] NYBBLE_INLINE BlockScale candidate(float amax, float global_amax, float stretch) const {
    return from_ideal((amax / element.max) * global_multiplier(global_amax) * stretch, global_amax);
  }

  /// The size of the error that a candidate makes on one element.
  [[nodiscard]] NYBBLE_INLINE float error(float x, BlockScale block, float global_amax) const {
    const float value = decode_finite(element, round_magnitude(element, saturated_bits(element, x * block.multiplier)));
    return magnitude((value * decode_finite(scale, block.stored) * global_amax) / range() - magnitude(x));
  }

  /// torchao's global scale. It is 1 where torchao's would be 0 and make NaNs of a zero tensor.
  [[nodiscard]] NYBBLE_INLINE float torchao_global(float global_amax) const {
    const float global = global_amax / range();
    return global == 0 ? 1.0F : global;
  }

  [[nodiscard]] NYBBLE_INLINE BlockScale torchao(float amax, float global) const {
    const u32 ideal = larger(saturated_bits(scale, (amax / element.max) / global), scale.min_exponent_field() << 23);
    const u32 code = round_magnitude(scale, ideal);
    const BlockScale block{smaller((1 / global) / decode_finite(scale, code), kFloat32Max), code};
    return unless_poisoned(block, is_finite(global) ? amax : global, scale.nan_code());
  }
};

/// What to store as the global scale of a group whose amax is `amax`.
NYBBLE_INLINE float stored_global(const Nvfp4Rule& rule, float amax, GlobalForm form) {
  return is_finite(amax) ? (form == GlobalForm::kAmax ? amax : rule.torchao_global(amax)) : from_bits(kNanBits);
}

/// The amax that a calibrated scale stands for. `range` is the largest value that the scale multiplies.
NYBBLE_INLINE float calibrated_amax(float value, GlobalForm form, float range) {
  return form == GlobalForm::kAmax ? value : (form == GlobalForm::kMultiplier ? value * range : range / value);
}

/// A block's scale times the global one. `range` is `Nvfp4Rule::range()`.
NYBBLE_INLINE float apply_global(float block_scale, float global, GlobalForm form, float range) {
  if (form == GlobalForm::kAmax) {
    // Transformer Engine's order overflows for an amax above 7.6e35. There, and only there, take the other.
    const float product = block_scale * global;
    return is_finite(product) ? product * (1 / range) : block_scale * (global * (1 / range));
  }
  return form == GlobalForm::kMultiplier ? block_scale * global : block_scale / global;
}

/// Delayed scaling: the next multiplier. `target` is the format's largest value over 2^margin.
NYBBLE_INLINE float next_multiplier(float multiplier, float amax, float target) {
  return is_finite(amax) && amax > 0 ? smaller(target / amax, kFloat32Max) : multiplier;
}

}  // namespace numerics
}  // namespace nybble
