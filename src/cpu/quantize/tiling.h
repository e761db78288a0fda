// How a matrix is cut into tiles that stay in cache while they are worked on.
#pragma once

#include "cpu/quantize/job.h"

namespace nybble::cpu {

/// What the schemes ask of a tile.
struct TileNeeds {
  Index rows = 1;  ///< a tile starts on a multiple of these
  Index cols = kTileAlignment;
  Index padded_rows = 1;
  bool whole_rows = false;
  bool zero_padding = false;
};

struct Tiling {
  static constexpr Index kSmallTile = 8192;  // elements that stay in L1 from the amax to the cast
  static constexpr Index kTallTile = 65536;  // and in L2

  /// Reads only the shape and strides of `x`, which is not empty.
  Tiling(const Matrix& x, const TileNeeds& needs, Index elements = kSmallTile) : whole{0, 0, x.rows, x.cols} {
    // A column-major source is read a cache line or two from each column.
    const Index least_rows = std::max<Index>(needs.rows, x.col_stride != 1 && x.row_stride == 1 ? 64 : 1);
    // Taller tiles stay wide enough for each row to be a long read.
    const Index widest =
        least_rows == 1 ? elements : (x.col_stride == 1 ? std::max<Index>(kTallTile / least_rows, 1024) : 256);
    cols = round_up(ceil_div(x.cols, needs.whole_rows ? 1 : ceil_div(x.cols, widest)), needs.cols);
    rows = std::min(ceil_div(elements, cols * least_rows) * least_rows, round_up(x.rows, needs.padded_rows));
    across = ceil_div(x.cols, cols);
  }

  [[nodiscard]] Index count() const { return across * ceil_div(whole.rows, rows); }

  /// Tiles are numbered row by row.
  [[nodiscard]] Region region(Index index) const { return region_at(index / across * rows, index % across * cols); }
  [[nodiscard]] Region region_at(Index row, Index col) const {
    return {row, col, std::min(rows, whole.rows - row), std::min(cols, whole.cols - col)};
  }

  Region whole;
  Index rows;
  Index cols;
  Index across;
};

}  // namespace nybble::cpu
