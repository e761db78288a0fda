// The bfloat16 values of codes, laid out for lookups in registers.
#pragma once

#include "core/matrix.h"

namespace nybble::cpu {

/// For codes below 128: the values, and their two bytes apart.
struct ByteTables {
  std::array<std::uint16_t, 128> values;
  std::array<std::uint8_t, 128> low;
  std::array<std::uint8_t, 128> high;
};

const ByteTables& byte_tables(Format format);

/// For each code of a scale, every E2M1 value times it.
using ScaledTables = std::array<std::array<std::uint16_t, 16>, 256>;

/// Aligned to a cache line.
const ScaledTables& scaled_tables(Format scale_format);

}  // namespace nybble::cpu
