// What cuBLASLt cannot fuse: scales for whole lines, a bias of any type, and an output that it could not align.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

/// The scale that is still owed once a line's block scales, if it has blocks, have been applied.
template <int kIsScaled, Encoding kEncoding>
NYBBLE_DEVICE float line_factor(const QuantizedView& q, i64 line) {
  if constexpr (kIsScaled == 0) {
    return 1;
  } else if constexpr (kEncoding.along_shift == kWhole) {
    return load_scale<kEncoding>(q, line, 0);
  } else {
    return with_global<kEncoding>(q, line, 1);
  }
}

template <FinishConfig kConfig>
NYBBLE_DEVICE void finish(const FinishConfig::Arguments& arguments) {
  const PlainView& out = arguments.out;
  const auto factor = [&](i64 row, i64 col) {
    return line_factor<kConfig.a_is_scaled, kConfig.a>(arguments.a, row) *
           line_factor<kConfig.w_is_scaled, kConfig.w>(arguments.w, col);
  };
  if constexpr (kConfig.out_dtype == kAbsent) {
    if (global_thread_index() == 0) {
      static_cast<float*>(out.data)[0] = factor(0, 0);
      static_cast<float*>(out.data)[kBetaOffset] = 0;
    }
  } else {
    const i64 runs = (out.cols + kRun - 1) / kRun;
    const i64 row = global_thread_index() / runs;
    const i64 col = (global_thread_index() - row * runs) * kRun;
    if (row >= out.rows) {
      return;
    }
    Run values = {};
    if (arguments.sums != nullptr) {
      load_run<kFloat32>({const_cast<float*>(arguments.sums), out.rows, out.cols, arguments.sums_stride, 1}, row, col,
                         values);
    }
    Run bias = {};
    if constexpr (kConfig.bias_dtype != kAbsent) {
      load_run<kConfig.bias_dtype>(arguments.bias, 0, col, bias);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = values[i] * factor(row, numerics::smaller(col + i, out.cols - 1)) + bias[i];
    }
    store_run<kConfig.out_dtype>(out, row, col, values);
  }
}

}  // namespace nybble::cuda
