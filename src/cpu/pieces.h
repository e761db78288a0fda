#pragma once

#include "core/matrix.h"
#include "cpu/parallel.h"

namespace nybble::cpu {

/// The most elements that `for_each_piece` hands over at once, rows padded to `kPieceAlignment` included.
inline constexpr Index kPieceSize = 4096;
inline constexpr Index kPieceAlignment = 64;

/// Covers a matrix with regions that fit a buffer on the stack, in parallel. Each starts on a multiple of 16 rows
/// and of 256 columns.
template <class Body>
void for_each_piece(const Context& ctx, Index rows, Index cols, double cycles_per_element, const Body& body) {
  constexpr Index kWidth = 256;
  const Index height = kPieceSize / std::clamp(round_up(cols, kPieceAlignment), kPieceAlignment, kWidth) / 16 * 16;
  const Index across = ceil_div(cols, kWidth);
  const int threads = threads_for(ctx, cycles_per_element * static_cast<double>(rows * cols));
  parallel_for(threads, across * ceil_div(rows, height), [&](Index index, int) {
    const Index row = index / across * height;
    const Index col = index % across * kWidth;
    body(Region{row, col, std::min(height, rows - row), std::min(kWidth, cols - col)});
  });
}

}  // namespace nybble::cpu
