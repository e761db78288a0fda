// The strided copy, for the layouts that a kernel does not read in place. It moves bits, and converts nothing.
#include <cstring>

#include "core/backend.h"
#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/copy.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Elements of `T` in a 32-bit lane.
template <class T>
constexpr Index kPerLane = 4 / sizeof(T);

/// Fills up to `kLanes` rows of `out`, a vector of each, from columns that are contiguous in `x`. Neighbouring columns
/// share a lane, so narrow elements need no more shuffles than wide ones.
template <class T>
HWY_INLINE void transpose_block(const T* x, Index col_stride, Index rows, Index cols, T* out, Index out_stride) {
  const hn::Rebind<T, hn::ScalableTag<u32>> part;
  U32s square[kLanes];
#pragma GCC unroll 16
  for (Index lane = 0; lane < kLanes; ++lane) {
    square[lane] = hn::Zero(kU32);
#pragma GCC unroll 4
    for (Index i = 0; i < kPerLane<T>; ++i) {
      if (const Index col = lane * kPerLane<T> + i; col < cols) {
        const auto column = hn::LoadU(part, x + col * col_stride);
        if constexpr (kPerLane<T> == 1) {
          square[lane] = column;
        } else {
          square[lane] |= hn::ShiftLeftSame(hn::PromoteTo(kU32, column), static_cast<int>(8 * sizeof(T) * i));
        }
      }
    }
  }
  transpose_square(square);
  const hn::ScalableTag<T> whole;
#pragma GCC unroll 16
  for (Index row = 0; row < rows; ++row) {
    store_up_to(hn::BitCast(whole, square[row]), whole, out + row * out_stride, cols);
  }
}

/// There are at least `kLanes` rows. The last block overlaps the one before, so that no load is partial.
template <class T>
void transpose(const T* x, Index col_stride, Index rows, Index cols, T* out, Index out_stride) {
  constexpr Index kWidth = kLanes * kPerLane<T>;
  for (Index col = 0; col < cols; col += kWidth) {
    for (Index next = 0; next < rows; next += kLanes) {
      const Index row = std::min(next, rows - kLanes);
      const T* from = x + col * col_stride + row;
      T* to = out + row * out_stride + col;
      if (col + kWidth <= cols) {
        transpose_block(from, col_stride, kLanes, kWidth, to, out_stride);
      } else {
        transpose_block(from, col_stride, kLanes, cols - col, to, out_stride);
      }
    }
  }
}

template <class T>
void copy_elements(const Matrix& x, const Matrix& out) {
  const T* from = pointer_cast<const T>(x.data);
  T* to = pointer_cast<T>(out.data);
  const Index cols = x.cols;
  const Index col_stride = x.col_stride;
  if (col_stride != 1 && x.row_stride == 1 && x.rows >= kLanes) {
    transpose(from, col_stride, x.rows, cols, to, out.row_stride);
    return;
  }
  for (Index row = 0; row < x.rows; ++row, from += x.row_stride, to += out.row_stride) {
    if (col_stride == 1) {
      std::memcpy(to, from, cols * sizeof(T));
      continue;
    }
#pragma GCC unroll 4
    for (Index col = 0; col < cols; ++col) {
      std::memcpy(to + col, from + col * col_stride, sizeof(T));
    }
  }
}

void copy_tile(const Matrix& x, const Matrix& out) {
  const Index size = size_of(x.dtype);
  (size == 4 ? copy_elements<u32> : (size == 2 ? copy_elements<u16> : copy_elements<u8>))(x, out);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {
namespace {

/// The last two dimensions of `x`, at `index` in those before them.
Matrix matrix_at(const TensorView& x, Index index) {
  const int rank = x.shape.rank();
  Index offset = 0;
  for (int i = rank - 3; i >= 0; --i) {
    offset += index % x.shape[i] * x.strides[i];
    index /= x.shape[i];
  }
  return {.data = x.as<std::byte>() + offset * size_of(x.dtype),
          .dtype = x.dtype,
          .rows = rank < 2 ? 1 : x.shape[-2],
          .cols = rank < 1 ? 1 : x.shape[-1],
          .row_stride = rank < 2 ? 0 : x.strides[-2],
          .col_stride = rank < 1 ? 1 : x.strides[-1]};
}

Matrix tile_of(const Matrix& x, Index row, Index col, Index height, Index width) {
  Matrix tile = x.slice(row, std::min(height, x.rows - row));
  tile.data = x.at(row, col);
  tile.cols = std::min(width, x.cols - col);
  return tile;
}

}  // namespace

void transfer(const Context& ctx, const TensorView& from, const TensorView& to) { copy(ctx, from, to); }

void copy(const Context& ctx, const TensorView& x, const TensorView& out) {
  if (x.count() == 0) {
    return;
  }
  constexpr Index kTileElements = 16384;
  constexpr Index kColumnMajorWidth = 256;
  const Matrix first = matrix_at(x, 0);
  const Index width = std::min(first.cols, first.row_stride == 1 ? kColumnMajorWidth : kTileElements);
  const Index height = kTileElements / width;
  const Index across = ceil_div(first.cols, width);
  const Index tiles = across * ceil_div(first.rows, height);
  const Index matrices = x.count() / (first.rows * first.cols);
  auto* kernel = NYBBLE_KERNEL(copy_tile);
  parallel_for(threads_for(ctx, 0.5 * static_cast<double>(x.count())), matrices * tiles, [&](Index index, int) {
    const Index matrix = index / tiles;
    const Index row = index % tiles / across * height;
    const Index col = index % across * width;
    const Matrix to{out.as<std::byte>() + matrix * first.rows * first.cols * size_of(x.dtype), x.dtype, first.rows,
                    first.cols, first.cols};
    kernel(tile_of(matrix_at(x, matrix), row, col, height, width), tile_of(to, row, col, height, width));
  });
}

}  // namespace nybble::cpu
#endif
