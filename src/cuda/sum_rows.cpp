#include "core/backend.h"
#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {
namespace {

void sum_bands(const Queue& queue, const Matrix& x, const Matrix& out) {
  queue.launch_threads(SumRowsConfig{static_cast<int>(x.dtype), static_cast<int>(out.dtype)}, out.rows * x.cols,
                       {view_of(x), view_of(out)});
}

}  // namespace

void sum_rows(const Context& ctx, const TensorView& x, const TensorView& out) {
  const Queue queue(ctx);
  Matrix rows = matrix_of(x);
  Tensor kept;
  while (rows.rows > kBandRows) {
    Tensor bands = ctx.empty({ceil_div(rows.rows, kBandRows), rows.cols}, DType::kFloat32);
    sum_bands(queue, rows, matrix_of(bands));
    rows = matrix_of(bands);
    kept = std::move(bands);
  }
  sum_bands(queue, rows, matrix_of(out));
}

}  // namespace nybble::cuda
