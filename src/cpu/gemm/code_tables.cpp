#include "cpu/gemm/code_tables.h"

namespace nybble::cpu {
namespace {

ScaledTables make_scaled(Format scale_format) {
  ScaledTables tables{};
  for (std::size_t scale = 0; scale < tables.size(); ++scale) {
    for (std::size_t code = 0; code < 16; ++code) {
      tables[scale][code] = numerics::to_bfloat16(code_values(Format::kE2M1)[code] * code_values(scale_format)[scale]);
    }
  }
  return tables;
}

template <Format kScaleFormat>
const ScaledTables& scaled_tables() {
  alignas(64) static const ScaledTables tables = make_scaled(kScaleFormat);
  return tables;
}

}  // namespace

const ByteTables& byte_tables(Format format) {
  static constexpr auto kTables = [] {
    std::array<ByteTables, kFormatCount> tables{};
    for (std::size_t f = 0; f < kFormatCount; ++f) {
      for (unsigned code = 0; code < 128; ++code) {
        const std::uint16_t bits = numerics::to_bfloat16(numerics::decode(static_cast<Format>(f), code));
        tables[f].values[code] = bits;
        tables[f].low[code] = bits & 0xFF;
        tables[f].high[code] = bits >> 8;
      }
    }
    return tables;
  }();
  return kTables[static_cast<std::size_t>(format)];
}

const ScaledTables& scaled_tables(Format scale_format) {
  return scale_format == Format::kE8M0
             ? scaled_tables<Format::kE8M0>()
             : (scale_format == Format::kE4M3 ? scaled_tables<Format::kE4M3>() : scaled_tables<Format::kE4M3Fnuz>());
}

}  // namespace nybble::cpu
