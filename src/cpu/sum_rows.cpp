// Sums over rows.
#include "core/backend.h"
#include "cpu/parallel.h"
#include "cpu/quantize/job.h"
#include "cpu/row_sums.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sum_rows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/pairs-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// The processor's own prefetcher loses track of several short rows that are read side by side.
constexpr Index kShortRow = 512;
constexpr Index kRowsAhead = 16;

template <Index kRows>
HWY_INLINE void add_rows(const Matrix x, Index first, Index cols, float* HWY_RESTRICT sums) {
  for_each_pair(cols, all_bfloat16(x), [&](auto place) NYBBLE_LAMBDA {
    Pair sum = load_pair(sums + place.col);
#pragma GCC unroll 8
    for (Index i = 0; i < kRows; ++i) {
      sum = sum + place.load(Row(x, first + i));
      if (x.row_stride <= kShortRow) {
        place.prefetch(Row(x, first + i + kRowsAhead));
      }
    }
    store_pair(sum, sums + place.col);
  });
}

void add_contiguous(const Matrix& x, Index rows, Index cols, float* sums) {
  Index row = 0;
  for (; row + 4 <= rows; row += 4) {
    add_rows<4>(x, row, cols, sums);
  }
  for (; row < rows; ++row) {
    add_rows<1>(x, row, cols, sums);
  }
}

/// Adds the first `rows` rows and `cols` columns of `x` to `sums`, which has room for a multiple of 64.
void add_corner(const Matrix& x, Index rows, Index cols, float* sums) {
  if (x.col_stride == 1) {
    add_contiguous(x, rows, cols, sums);
    return;
  }
  constexpr Index kSide = 64;
  HWY_ALIGN float staged[kSide * kSide];
  for (Index col = 0; col < cols; col += kSide) {
    for (Index row = 0; row < rows; row += kSide) {
      const Region piece{row, col, std::min(kSide, rows - row), std::min(kSide, cols - col)};
      read_region(x, piece, staged, kSide);
      add_contiguous({pointer_cast<std::byte>(staged), DType::kFloat32, kSide, kSide, kSide}, piece.rows, piece.cols,
                     sums + col);
    }
  }
}

void finish_strip(const Matrix& bands, const Matrix& out, Index strip) {
  const Index col = strip * RowSums::kStripCols;
  const Index cols = std::min(RowSums::kStripCols, out.cols - col);
  HWY_ALIGN float sums[RowSums::kStripCols];
  std::fill_n(sums, round_up(cols, kPair), 0.0F);
  add_contiguous(corner_of(bands, {.col = col}), bands.rows, cols, sums);
  write_row(sums, cols, out.dtype, out.at(0, col));
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

RowSums::RowSums(const Context& ctx, Index rows, Index cols)
    : ctx_(ctx), sums_(ctx.empty({ceil_div(rows, kBandRows), round_up(cols, kTileAlignment)}, DType::kFloat32)) {}

void RowSums::add(const Matrix& values, Region region) const {
  for (Index done = 0; done < region.rows;) {
    const Index row = region.row + done;
    const Index rows = std::min(region.rows - done, kBandRows - row % kBandRows);
    float* sums = sums_of(row / kBandRows) + region.col;
    if (row % kBandRows == 0) {
      std::fill_n(sums, round_up(region.cols, kTileAlignment), 0.0F);
    }
    NYBBLE_KERNEL(add_corner)(values.slice(done, rows), rows, region.cols, sums);
    done += rows;
  }
}

void RowSums::finish(const TensorView& out) const {
  const Matrix bands = matrix_of(sums_);
  const Matrix total = matrix_of(out);
  parallel_for(threads_for(ctx_, 0.2 * static_cast<double>(sums_.count())), ceil_div(total.cols, kStripCols),
               [&](Index strip, int) { NYBBLE_KERNEL(finish_strip)(bands, total, strip); });
}

void sum_rows(const Context& ctx, const TensorView& x, const TensorView& out) {
  constexpr Index kRows = RowSums::kBandRows;
  constexpr Index kCols = 4096;
  const Matrix matrix = matrix_of(x);
  const RowSums sums(ctx, matrix.rows, matrix.cols);
  const Index across = ceil_div(matrix.cols, kCols);
  const int threads = threads_for(ctx, 0.1 * static_cast<double>(x.count()));
  parallel_for(threads, ceil_div(matrix.rows, kRows) * across, [&](Index index, int) {
    const Index row = index / across * kRows;
    const Index col = index % across * kCols;
    const Region region{row, col, std::min(kRows, matrix.rows - row), std::min(kCols, matrix.cols - col)};
    sums.add(corner_of(matrix, region), region);
  });
  sums.finish(out);
}

}  // namespace nybble::cpu
#endif
