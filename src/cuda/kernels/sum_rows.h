// A thread adds up one column of one band of rows, in order, as a fused kernel does with its tile.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

template <SumRowsConfig kConfig>
NYBBLE_DEVICE void sum_rows(const SumRowsConfig::Arguments& arguments) {
  const PlainView& x = arguments.x;
  const i64 band = global_thread_index() / x.cols;
  const i64 col = global_thread_index() - band * x.cols;
  if (band >= arguments.out.rows) {
    return;
  }
  const i64 end = numerics::smaller((band + 1) * kBandRows, x.rows);
  float total = 0;
  NYBBLE_UNROLL_BY(16)
  for (i64 row = band * kBandRows; row < end; ++row) {
    total += load_value<kConfig.dtype>(x, row, col);
  }
  store_value<kConfig.out_dtype>(arguments.out, band, col, total);
}

}  // namespace nybble::cuda
