#pragma once

#include "core/matrix.h"
#include "cpu/parallel.h"

namespace nybble::cpu {

/// The most elements that `for_each_piece` hands over at once, rows padded to `kPieceAlignment` included.
inline constexpr Index kPieceSize = 4096;
inline constexpr Index kPieceAlignment = 64;
inline constexpr Index kWidestPiece = 1024;

/// A contiguous matrix as one long row, for work that does not care where rows end. Short rows would waste lanes.
inline Matrix flattened(const Matrix& x) {
  return x.col_stride == 1 && x.row_stride == x.cols ? Matrix{x.data, x.dtype, 1, x.rows * x.cols, x.rows * x.cols, 1}
                                                     : x;
}

/// Covers a matrix with regions that fit a buffer on the stack, in parallel. Each starts on a multiple of `least_rows`,
/// at most 64, and of `kPieceAlignment` columns. They are as wide as that allows, since long rows stream fastest.
template <class Body>
void for_each_piece(const Context& ctx, Index rows, Index cols, Index least_rows, double cycles_per_element,
                    const Body& body) {
  if (rows == 0 || cols == 0) {
    return;
  }
  const Index widest = std::min(kWidestPiece, kPieceSize / least_rows);
  const Index width = std::min(round_up(cols, kPieceAlignment), widest);
  const Index height = kPieceSize / width / least_rows * least_rows;
  const Index across = ceil_div(cols, width);
  const int threads = threads_for(ctx, cycles_per_element * static_cast<double>(rows * cols));
  parallel_for(threads, across * ceil_div(rows, height), [&](Index index, int) {
    const Index row = index / across * height;
    const Index col = index % across * width;
    body(Region{row, col, std::min(height, rows - row), std::min(width, cols - col)});
  });
}

}  // namespace nybble::cpu
