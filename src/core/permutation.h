#pragma once

#include "core/dispatch.h"
#include "core/matrix.h"
#include "nybble/permutation.h"

namespace nybble {

/// The matrices have one type and contiguous rows. Those that are written are contiguous altogether.
struct RowExchange {
  Matrix tokens;
  Matrix rows;
  Routes routes;
  const float* weights = nullptr;
  Matrix dot_with;
  float* dots = nullptr;
};

/// Writes `rows`, and `dots` unless that is null.
NYBBLE_BACKEND_FUNCTION(void, spread_rows, const RowExchange& exchange);
/// Writes `tokens`.
NYBBLE_BACKEND_FUNCTION(void, combine_rows, const RowExchange& exchange);

namespace cpu {

/// `chosen` is [tokens, k], and `mask` is shaped like `scores`.
void top_k(const Context& ctx, const Matrix& scores, Index k, std::int64_t* chosen, std::uint8_t* mask);

}  // namespace cpu
}  // namespace nybble
