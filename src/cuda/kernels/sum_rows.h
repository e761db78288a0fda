// Column sums of a band of rows, in a fixed order and with no atomics.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

template <SumRowsConfig kConfig>
NYBBLE_DEVICE void sum_rows(const SumRowsConfig::Arguments& arguments) {
  constexpr int kCols = SumRowsConfig::kCols;
  constexpr int kRuns = kCols / kRun;
  constexpr int kRows = kThreads / kRuns;
  static_assert(kCols == kThreads);
  const i64 across = (arguments.x.cols + kCols - 1) / kCols;
  const i64 band = block_index() / across;
  const i64 left = block_index() % across * kCols;
  const i64 end = numerics::smaller((band + 1) * arguments.band_rows, arguments.x.rows);

  Run sums = {};
  for (i64 row = band * arguments.band_rows + thread_index() / kRuns; row < end; row += kRows) {
    Run values;
    load_run<kConfig.dtype>(arguments.x, row, left + thread_index() % kRuns * kRun, values);
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      sums[i] += values[i];
    }
  }
  store_run<kFloat32>({shared_memory(), 1, kThreads * kRun, 0, 1}, 0, thread_index() * kRun, sums);
  barrier();
  float total = 0;
  for (int row = 0; row < kRows; ++row) {
    total += reinterpret_cast<const float*>(shared_memory())[row * kCols + thread_index()];
  }
  if (left + thread_index() < arguments.x.cols) {
    store_value<kConfig.out_dtype>(arguments.out, band, left + thread_index(), total);
  }
}

}  // namespace nybble::cuda
