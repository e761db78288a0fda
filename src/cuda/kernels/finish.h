// The epilogue of a product, where cuBLASLt cannot fuse all of it or cannot write the output in place.
#pragma once

#include "cuda/kernels/stack.h"
#include "nybble/numerics/activation.h"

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

/// Calls `combine(value, loaded)` with the run of `x`, if there is an `x`.
template <int kDType, class Combine>
NYBBLE_DEVICE void combine_run(Run& values, const PlainView& x, i64 row, i64 col, Combine combine) {
  if constexpr (kDType != kAbsent) {
    Run loaded;
    load_run<kDType>(x, row, col, loaded);
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = combine(values[i], loaded[i]);
    }
  }
}

template <FinishConfig kConfig>
NYBBLE_DEVICE float factor_of(const FinishConfig::Arguments& arguments, i64 row, i64 col) {
  return line_factor<kConfig.a_is_scaled, kConfig.a>(arguments.a, row) *
         line_factor<kConfig.w_is_scaled, kConfig.w>(arguments.w, col);
}

/// The activation of `z`, or in the backward pass `z` times its slope at `saved`.
template <FinishConfig kConfig>
struct BuiltInActivation {
  static NYBBLE_DEVICE float apply(float z, float saved) {
    constexpr auto kActivation = static_cast<Activation>(kConfig.activation);
    return kConfig.backward != 0 ? z * numerics::activation_slope<kActivation>(saved)
                                 : numerics::activate<kActivation>(z);
  }
};

/// Returns the bits of the run's amax.
template <FinishConfig kConfig, class Activate>
NYBBLE_DEVICE u32 finish_run(const FinishConfig::Arguments& arguments, i64 matrix, i64 row, i64 col) {
  const PlainView sums = arguments.sums.at(matrix, kFloat32);
  const PlainView aux = arguments.aux.at(matrix, kConfig.aux_dtype);
  Run values;
  load_run<kFloat32>(sums, row, col, values);
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    values[i] =
        values[i] * factor_of<kConfig>(arguments, row, numerics::smaller(col + i, sums.cols - 1)) * arguments.alpha;
  }
  combine_run<kConfig.alphas_dtype>(values, arguments.alphas, 0, col, [](float z, float alpha) { return z * alpha; });
  combine_run<kConfig.bias_dtype>(values, arguments.bias.at(matrix, kConfig.bias_dtype), 0, col,
                                  [](float z, float bias) { return z + bias; });
  combine_run<kConfig.c_dtype>(values, arguments.c.at(matrix, kConfig.c_dtype), row, col,
                               [&](float z, float c) { return z + arguments.beta * c; });
  if constexpr (kConfig.backward != 0) {
    combine_run<kConfig.aux_dtype>(values, aux, row, col,
                                   [](float z, float saved) { return Activate::apply(z, saved); });
  } else if constexpr (kConfig.aux_dtype != kAbsent) {
    store_run<kConfig.aux_dtype>(aux, row, col, values);
  }
  u32 amax = 0;
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    values[i] = kConfig.backward != 0 ? values[i] : Activate::apply(values[i], 0);
    amax = numerics::larger(amax, col + i < sums.cols ? numerics::magnitude_bits(values[i]) : 0);
  }
  if constexpr (kConfig.keeps_float32 != 0) {
    store_run<kFloat32>(sums, row, col, values);
  }
  store_run<kConfig.out_dtype>(arguments.out.at(matrix, kConfig.out_dtype), row, col, values);
  return amax;
}

template <FinishConfig kConfig, class Activate = BuiltInActivation<kConfig>>
NYBBLE_DEVICE void finish(const FinishConfig::Arguments& arguments) {
  if constexpr (kConfig.out_dtype == kAbsent) {
    if (global_thread_index() == 0) {
      auto* scalars = static_cast<float*>(arguments.out.first.data);
      scalars[0] = factor_of<kConfig>(arguments, 0, 0) * arguments.alpha;
      scalars[kBetaOffset] = arguments.beta;
    }
  } else {
    const auto [matrix, row, col] = RunPlace(arguments.out.first);
    const u32 amax = matrix < arguments.count ? finish_run<kConfig, Activate>(arguments, matrix, row, col) : 0;
    if constexpr (kConfig.has_amax != 0) {
      if (const u32 of_warp = lanes_max<kWarp>(amax); thread_index() % kWarp == 0) {
        atomic_max(arguments.amax, of_warp);
      }
    }
  }
}

}  // namespace nybble::cuda
