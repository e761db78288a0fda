// Column sums. Rows are added in fixed bands and the bands in order, so threads change no bit.
#include "core/backend.h"
#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/sum_rows.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_INLINE void add_rows(const T* x, Index stride, Index rows, Index cols, float* HWY_RESTRICT sums) {
  Index row = 0;
  for (; row + 4 <= rows; row += 4, x += 4 * stride) {
    for (Index col = 0; col < cols; col += kLanes) {
      F32s sum = hn::LoadU(kF32, sums + col);
      for (Index i = 0; i < 4; ++i) {
        sum = hn::Add(sum, load_floats(x + i * stride + col, cols - col));
      }
      hn::StoreU(sum, kF32, sums + col);
    }
  }
  for (; row < rows; ++row, x += stride) {
    for (Index col = 0; col < cols; col += kLanes) {
      hn::StoreU(hn::Add(hn::LoadU(kF32, sums + col), load_floats(x + col, cols - col)), kF32, sums + col);
    }
  }
}

/// `sums` has room for whole chunks.
void sum_region(const Matrix& x, Region region, float* sums) {
  std::fill_n(sums, round_up(region.cols, kChunk), 0.0F);
  if (x.col_stride == 1) {
    with_element_type(x.dtype, [&]<class T>(T*) HWY_ATTR {
      add_rows(pointer_cast<const T>(x.at(region.row, region.col)), x.row_stride, region.rows, region.cols, sums);
    });
    return;
  }
  constexpr Index kSide = 64;
  HWY_ALIGN float staged[kSide * kSide];
  for (Index col = 0; col < region.cols; col += kSide) {
    for (Index row = 0; row < region.rows; row += kSide) {
      const Region piece{region.row + row, region.col + col, std::min(kSide, region.rows - row),
                         std::min(kSide, region.cols - col)};
      read_region(x, piece, staged, kSide);
      add_rows(staged, kSide, piece.rows, piece.cols, sums + col);
    }
  }
}

void finish_sums(const Matrix& bands, float* sums, const Matrix& out) {
  sum_region(bands, {0, 0, bands.rows, bands.cols}, sums);
  write_row(sums, out.cols, out.dtype, out.data);
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void sum_rows(const Context& ctx, const TensorView& x, const TensorView& out) {
  constexpr Index kBandRows = 256;
  constexpr Index kBandCols = 4096;
  const Matrix matrix = matrix_of(x);
  const Index bands = ceil_div(matrix.rows, kBandRows);
  const Index across = ceil_div(matrix.cols, kBandCols);
  const Index stride = round_up(matrix.cols, 64);
  const Tensor sums = ctx.empty({bands + 1, stride}, DType::kFloat32);
  auto* kernel = NYBBLE_KERNEL(sum_region);
  parallel_for(threads_for(ctx, 0.1 * static_cast<double>(x.count())), bands * across, [&](Index index, int) {
    const Index band = index / across;
    const Index col = index % across * kBandCols;
    const Region region{band * kBandRows, col, std::min(kBandRows, matrix.rows - band * kBandRows),
                        std::min(kBandCols, matrix.cols - col)};
    kernel(matrix, region, sums.as<float>() + band * stride + col);
  });
  const DefaultFloatMode mode;
  NYBBLE_KERNEL(finish_sums)(matrix_of(sums).slice(0, bands), sums.as<float>() + bands * stride, matrix_of(out));
}

}  // namespace nybble::cpu
#endif
