#include "nybble/scheme.h"

#include <bit>
#include <cmath>

#include "core/named_table.h"

namespace nybble {
namespace {

/// Vector kernels decode through float16, and products leave room for E5M2's range.
constexpr bool kernels_can_take(Format format) {
  const numerics::FormatSpec f = numerics::spec(format);
  const bool fields_fit =
      f.exponent_bits >= 1 && f.exponent_bits <= 5 && f.mantissa_bits >= 1 && f.exponent_bits + f.mantissa_bits <= 7;
  const bool range_fits = f.max <= 57344 && numerics::decode(f, 1) >= 0x1p-17F;
  return fields_fit && range_fits && numerics::decode(f, numerics::saturate(f, f.max)) == f.max &&
         (!f.is_integer() || (f.exponent_bits == 1 && f.mantissa_bits == 6));
}

#define NYBBLE_CHECK_ROW(Name, name, ...)                                              \
  static_assert(Format::k##Name == Format::kE8M0 || kernels_can_take(Format::k##Name), \
                name " is outside the limits in docs/formats.md");
NYBBLE_FORMATS(NYBBLE_CHECK_ROW)

constexpr Scheme fp8(Block block, ScaleRule rule) { return {.block = block, .rule = rule}; }

constexpr Scheme mx(Format format, ScaleRule rule = ScaleRule::kUp) {
  return {.format = format, .block = Block::run(32), .scale_format = Format::kE8M0, .rule = rule};
}

constexpr Scheme nvfp4(Block block) {
  return {.format = Format::kE2M1,
          .block = block,
          .scale_format = Format::kE4M3,
          .rule = ScaleRule::kNvfp4,
          .global_scope = GlobalScope::kTensor};
}

const NamedTable<Scheme>& schemes() {
  static const NamedTable<Scheme> table = {
      {"fp8", fp8(Block::tensor(), ScaleRule::kExact)},
      {"fp8_row", fp8(Block::row(), ScaleRule::kExact)},
      {"fp8_block", fp8(Block::run(128), ScaleRule::kPow2)},
      {"fp8_block2d", fp8(Block::square(128), ScaleRule::kPow2)},
      {"mxfp8", mx(Format::kE4M3)},
      {"mxfp6", mx(Format::kE2M3)},
      {"mxfp4", mx(Format::kE2M1)},
      {"nvfp4", nvfp4(Block::run(16))},
      {"nvfp4_2d", nvfp4(Block::square(16))},
      {"mxint8", mx(Format::kInt8, ScaleRule::kEven)},
  };
  return table;
}

bool has_fnuz_formats(std::string_view chip) {
  static constexpr std::string_view kChips[] = {"gfx942", "gfx950", "sm_80",   "sm_86",   "sm_87",  "sm_89",
                                                "sm_90",  "sm_90a", "sm_100",  "sm_100a", "sm_103", "sm_103a",
                                                "sm_110", "sm_120", "sm_120a", "sm_121"};
  return kChips[find_name("chip", chip, kChips)] == "gfx942";
}

Format in_dialect(Format format, bool fnuz) {
  if (format == Format::kE4M3 || format == Format::kE4M3Fnuz) {
    return fnuz ? Format::kE4M3Fnuz : Format::kE4M3;
  }
  if (format == Format::kE5M2 || format == Format::kE5M2Fnuz) {
    return fnuz ? Format::kE5M2Fnuz : Format::kE5M2;
  }
  return format;
}

void validate_block(Block block) {
  const bool whole = block == Block::tensor() || block == Block::row();
  const bool length =
      block.along >= 16 && block.along <= 256 && std::has_single_bit(static_cast<unsigned>(block.along));
  if (!whole && !(length && (block.across == 1 || block.across == block.along))) {
    throw ValueError("scheme: block is ", block.across, "x", block.along,
                     ", expected a tensor, a row, 1xN or NxN, with N a power of two from 16 to 256");
  }
}

void validate_scale_format(const Scheme& scheme, std::string_view expected) {
  const std::string_view given = scheme.scale_format ? name_of(in_dialect(*scheme.scale_format, false)) : "float32";
  if (given != expected) {
    throw ValueError("scheme: scale_format is ", given, ", but rule '", name_of(scheme.rule), "' makes ", expected,
                     " scales");
  }
}

void validate_two_levels(const Scheme& scheme) {
  validate_scale_format(scheme, "e4m3");
  // Products rely on an element times its scale being exact in bfloat16.
  if (const int bits = numerics::spec(scheme.format).mantissa_bits; bits > 3) {
    throw ValueError("scheme: format is ", name_of(scheme.format), ", with ", bits, " mantissa bits, but rule '",
                     name_of(scheme.rule), "' takes at most 3");
  }
  if (scheme.block.along == Block::kWhole) {
    throw ValueError("scheme: block must be 1xN or NxN under rule '", name_of(scheme.rule), "'");
  }
  if (scheme.rule == ScaleRule::kNvfp4 && scheme.global_scope == GlobalScope::kNone) {
    throw ValueError("scheme: global_scope is 'none', but rule 'nvfp4' needs 'tensor' or 'row'");
  }
  if (scheme.global_scope == GlobalScope::kRow && scheme.block.across != 1) {
    throw ValueError("scheme: global_scope is 'row', but the block spans ", scheme.block.across, " rows");
  }
  const float largest = numerics::spec(scheme.scale_format.value_or(Format::kE4M3)).max;
  if (scheme.scale_max != 0 && !(scheme.scale_max >= 1 && scheme.scale_max <= largest)) {
    throw ValueError("scheme: scale_max is ", scheme.scale_max, ", expected a value from 1 to ", largest);
  }
}

void validate_four_over_six(const Scheme& scheme) {
  if (scheme.rule != ScaleRule::kNvfp4 || scheme.format != Format::kE2M1 || scheme.block.along != 16) {
    throw ValueError("scheme: four_over_six needs rule 'nvfp4', format e2m1 and blocks of 16");
  }
  if (scheme.hadamard || scheme.rounding != Rounding::kNearest) {
    throw ValueError("scheme: four_over_six excludes hadamard and stochastic rounding");
  }
}

}  // namespace

void Scheme::validate() const {
  if (format == Format::kE8M0) {
    throw ValueError("scheme: format is e8m0, which has no sign and no zero and can only be a scale_format");
  }
  validate_block(block);
  const bool float32_scales = rule == ScaleRule::kExact || rule == ScaleRule::kPow2;
  if (rule == ScaleRule::kNvfp4 || rule == ScaleRule::kNvfp4Torchao) {
    validate_two_levels(*this);
  } else {
    validate_scale_format(*this, float32_scales ? "float32" : "e8m0");
    if (global_scope != GlobalScope::kNone || scale_max != 0) {
      throw ValueError("scheme: global_scope and scale_max need an NVFP4 rule, not '", name_of(rule), "'");
    }
  }
  if (!std::isfinite(amax_floor) || amax_floor < 0 || (amax_floor != 0 && !float32_scales)) {
    throw ValueError("scheme: amax_floor is ", amax_floor, ", expected 0, or a positive value with float32 scales");
  }
  if (four_over_six != FourOverSix::kOff) {
    validate_four_over_six(*this);
  }
}

Scheme Scheme::on(std::string_view chip) const {
  const bool fnuz = has_fnuz_formats(chip);
  Scheme result = *this;
  result.format = in_dialect(format, fnuz);
  if (scale_format) {
    result.scale_format = in_dialect(*scale_format, fnuz);
    // Keep the headroom that scale_max left below the old format's largest value, to the nearest power of two.
    const float largest = numerics::spec(*result.scale_format).max;
    if (result.scale_format != scale_format && scale_max != 0) {
      result.scale_max = scale_max == numerics::spec(*scale_format).max
                             ? 0
                             : std::clamp(scale_max * (fnuz ? 0.5F : 2.0F), 1.0F, largest);
    }
  }
  return result;
}

numerics::Nvfp4Rule Scheme::two_level_rule() const {
  const numerics::FormatSpec scale = numerics::spec(scale_format.value_or(Format::kE4M3));
  // 4-over-6 may stretch a scale by 1.5, so by default it stops at the format's top power of two: 256 for E4M3.
  const float largest = four_over_six == FourOverSix::kOff ? scale.max : numerics::power_of_two(scale.max_exponent());
  return {numerics::spec(format), scale, scale_max != 0 ? scale_max : largest};
}

Scheme scheme(std::string_view name) { return schemes().find("scheme", name); }

std::vector<std::string_view> scheme_names() { return schemes().names(); }

}  // namespace nybble
