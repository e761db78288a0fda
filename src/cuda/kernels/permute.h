// Tokens to their experts' rows and back. Both go token by token, so each sum has one owner and needs no atomics.
#pragma once

#include "cuda/kernels/butterfly.h"
#include "cuda/kernels/memory.h"
#include "cuda/kernels/training_arguments.h"

namespace nybble::cuda {

template <>
inline constexpr int kResidentBlocks<PermuteConfig> = 4;

/// Tells the compiler that rows are contiguous, which saves it an address for each element of a run.
NYBBLE_DEVICE PlainView dense(const PlainView& x) { return {x.data, x.rows, x.cols, x.row_stride, 1}; }

/// Calls `body(row, weight, index of the weight)` for each link of `token` that leads somewhere.
template <class Body>
NYBBLE_DEVICE void for_each_link(const PermuteConfig::Arguments& arguments, i64 token, Body body) {
  const bool reads_slots = arguments.weights != nullptr || arguments.dots != nullptr;
  for (i64 i = 0; i < arguments.slots; ++i) {
    const RowLink link = arguments.links[token * arguments.slots + i];
    if (link.slot < 0) {
      return;
    }
    if (link.row >= 0 && link.row < arguments.rows.rows && (link.slot < arguments.slots || !reads_slots)) {
      const i64 at = token * arguments.slots + link.slot;
      body(link.row, arguments.weights != nullptr ? arguments.weights[at] : 1.0F, at);
    }
  }
}

template <int kDType>
NYBBLE_DEVICE void store_scaled(const PlainView& out, i64 row, i64 col, const Run& values, float weight) {
  Run scaled;
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    scaled[i] = values[i] * weight;
  }
  store_run<kDType>(dense(out), row, col, scaled);
}

template <int kDType>
NYBBLE_DEVICE void spread_run(const PermuteConfig::Arguments& arguments, i64 token, i64 col) {
  Run values;
  load_run<kDType>(dense(arguments.tokens), token, col, values);
  for_each_link(arguments, token, [&](i64 row, float weight, i64) {
    store_scaled<kDType>(arguments.rows, row, col, values, weight);
    if (col == 0) {
      arguments.reached[row] = 1;
    }
  });
}

template <int kDType>
NYBBLE_DEVICE void combine_run(const PermuteConfig::Arguments& arguments, i64 token, i64 col) {
  Run sums = {};
  bool is_first = true;
  for_each_link(arguments, token, [&](i64 row, float weight, i64) {
    Run values;
    load_run<kDType>(dense(arguments.rows), row, col, values);
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      sums[i] = (is_first ? -0.0F : sums[i]) + values[i] * weight;
    }
    is_first = false;
  });
  store_run<kDType>(dense(arguments.tokens), token, col, sums);
}

/// A whole warp takes the token, so that all its lanes follow the same links to each shuffle.
template <int kDType>
NYBBLE_DEVICE void spread_with_dots(const PermuteConfig::Arguments& arguments, i64 token, int lane) {
  for_each_link(arguments, token, [&](i64 row, float weight, i64 at) {
    float dot = 0;
    for (i64 col = lane * kRun; col < arguments.tokens.cols; col += kWarp * kRun) {
      Run values;
      Run others;
      load_run<kDType>(dense(arguments.tokens), token, col, values);
      load_run<kDType>(dense(arguments.dot_with), row, col, others);
      store_scaled<kDType>(arguments.rows, row, col, values, weight);
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        dot += values[i] * others[i];
      }
    }
    dot = fold_lanes<kWarp>(dot, Plus{});
    if (lane == 0) {
      arguments.dots[at] = dot;
      arguments.reached[row] = 1;
    }
  });
}

template <PermuteConfig kConfig>
NYBBLE_DEVICE void permute(const PermuteConfig::Arguments& arguments) {
  constexpr int kDType = kConfig.dtype;
  constexpr int kOperation = kConfig.operation;
  if constexpr (kOperation == PermuteConfig::kSpread || kOperation == PermuteConfig::kCombine) {
    const i64 runs = (arguments.tokens.cols + kRun - 1) / kRun;
    const i64 token = global_thread_index() / runs;
    const i64 col = (global_thread_index() - token * runs) * kRun;
    if (token < arguments.tokens.rows && kOperation == PermuteConfig::kSpread) {
      spread_run<kDType>(arguments, token, col);
    } else if (token < arguments.tokens.rows) {
      combine_run<kDType>(arguments, token, col);
    }
  } else {
    // The host counts `kLanes` threads for each, so a wider warp takes more than one.
    constexpr int kEach = kWarp / PermuteConfig::kLanes;
    const int lane = thread_index() % kWarp;
    for (i64 i = global_thread_index() / kWarp * kEach, end = i + kEach; i < end; ++i) {
      if (kOperation == PermuteConfig::kSpreadWithDots && i < arguments.tokens.rows) {
        spread_with_dots<kDType>(arguments, i, lane);
      } else if (kOperation == PermuteConfig::kClear && i < arguments.rows.rows && arguments.reached[i] == 0) {
        for (i64 col = lane * kRun; col < arguments.rows.cols; col += kWarp * kRun) {
          store_run<kDType>(dense(arguments.rows), i, col, Run{});
        }
      }
    }
  }
}

}  // namespace nybble::cuda
