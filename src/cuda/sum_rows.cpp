#include "core/backend.h"
#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {
namespace {

void sum_bands(const Queue& queue, const Matrix& x, Index band_rows, const Matrix& out) {
  queue.launch(SumRowsConfig{static_cast<int>(x.dtype), static_cast<int>(out.dtype)},
               out.rows * ceil_div(x.cols, SumRowsConfig::kCols), {view_of(x), view_of(out), band_rows},
               SumRowsConfig::kSharedBytes);
}

}  // namespace

void sum_rows(const Context& ctx, const TensorView& x, const TensorView& out) {
  constexpr Index kBandRows = 256;
  const Queue queue(ctx);
  Matrix rows = matrix_of(x);
  Tensor bands;
  if (rows.rows > kBandRows) {
    bands = ctx.empty({ceil_div(rows.rows, kBandRows), rows.cols}, DType::kFloat32);
    sum_bands(queue, rows, kBandRows, matrix_of(bands));
    rows = matrix_of(bands);
  }
  sum_bands(queue, rows, rows.rows, matrix_of(out));
}

}  // namespace nybble::cuda
