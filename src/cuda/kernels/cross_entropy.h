// Each pass reads a token's logits once. In the forward pass every thread keeps a running maximum and sum.
#pragma once

#include "cuda/kernels/butterfly.h"
#include "cuda/kernels/memory.h"
#include "cuda/kernels/training_arguments.h"
#include "nybble/numerics/activation.h"

namespace nybble::cuda {

NYBBLE_DEVICE float natural_log(float x) {
#ifdef __CUDACC__
  return logf(x);
#else
  return __builtin_logf(x);
#endif
}

/// Shares out `row` among the block, and calls `body(first column, count, values)` for each run. A short first run
/// puts the others on whole chunks, even in a vocabulary of odd size.
template <int kDType, class Body>
NYBBLE_DEVICE void for_each_run(const PlainView& row, Body body) {
  const i64 misfit = static_cast<i64>(reinterpret_cast<u64>(row.data) % 16) / element_bytes(kDType);
  for (i64 start = thread_index() * kRun - misfit; start < row.cols; start += kThreads * kRun) {
    const i64 col = numerics::larger<i64>(start, 0);
    const i64 end = numerics::smaller(start + kRun, row.cols);
    Run values;
    load_run<kDType>({row.data, 1, end, 0, 1}, 0, col, values);
    body(col, static_cast<int>(end - col), values);
  }
}

template <int kDType>
NYBBLE_DEVICE void loss_of_token(const CrossEntropyConfig::Arguments& arguments, const PlainView& row, i64 target) {
  float largest = -numerics::kFloat32Max;  // finite, so that -Inf minus it is no NaN
  float sum = 0;
  float total = 0;
  for_each_run<kDType>(row, [&](i64, int count, Run& logits) {
    float raised = largest;
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      total += logits[i];
      logits[i] = i < count ? logits[i] : numerics::from_bits(numerics::kSignBit | numerics::kInfBits);
      raised = numerics::larger(raised, logits[i]);  // this drops a NaN, but its exponential does not
    }
    sum *= numerics::exponential(largest - raised);
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      sum += numerics::exponential(logits[i] - raised);
    }
    largest = raised;
  });
  auto* slots = reinterpret_cast<float*>(shared_memory());

  const float overall = fold_block(largest, slots, [](float a, float b) { return numerics::larger(a, b); });
  sum = fold_block(sum * numerics::exponential(largest - overall), slots + kThreads / kWarp, Plus{});
  total = fold_block(total, slots + 2 * (kThreads / kWarp), Plus{});
  if (thread_index() == 0) {
    const bool is_class = target >= 0 && target < row.cols;
    const float chosen = is_class ? load_value<kDType>(row, 0, target) : numerics::from_bits(numerics::kNanBits);
    float loss = (1 - arguments.smoothing) * (overall - chosen);
    if (arguments.smoothing != 0) {
      loss += arguments.smoothing * (overall - total / static_cast<float>(row.cols));
    }
    arguments.losses[block_index()] = loss + natural_log(sum);
    arguments.normalizers[2 * block_index()] = overall;
    arguments.normalizers[2 * block_index() + 1] = is_class ? sum : chosen;
  }
}

template <int kDType>
NYBBLE_DEVICE void gradient_of_token(const CrossEntropyConfig::Arguments& arguments, const PlainView& row, i64 target,
                                     void* out) {
  const float grad = arguments.is_mean != 0 ? arguments.losses[0] / arguments.normalizers[2 * arguments.tokens]
                                            : arguments.losses[block_index()];
  const float largest = arguments.normalizers[2 * block_index()];
  const float factor = grad / arguments.normalizers[2 * block_index() + 1];
  const float shared = -grad * arguments.smoothing / static_cast<float>(row.cols);
  const float own = grad * (1 - arguments.smoothing);
  for_each_run<kDType>(row, [&](i64 col, int count, Run& values) {
    const int position = target >= col && target < col + count ? static_cast<int>(target - col) : -1;
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] =
          numerics::mul_add(numerics::exponential(values[i] - largest), factor, shared) - (i == position ? own : 0);
    }
    store_run<kDType>({out, 1, col + count, 0, 1}, 0, col, values);
  });
}

NYBBLE_DEVICE void mean_of_losses(const CrossEntropyConfig::Arguments& arguments) {
  float sum = 0;
  float counted = 0;
  for (i64 token = thread_index(); token < arguments.tokens; token += kThreads) {
    sum += arguments.losses[token];
    counted += arguments.targets[token] != arguments.ignored ? 1.0F : 0.0F;
  }
  auto* slots = reinterpret_cast<float*>(shared_memory());
  sum = fold_block(sum, slots, Plus{});
  counted = numerics::larger(fold_block(counted, slots + kThreads / kWarp, Plus{}), 1.0F);
  if (thread_index() == 0) {
    *arguments.mean = sum / counted;
    arguments.normalizers[2 * arguments.tokens] = counted;
  }
}

template <CrossEntropyConfig kConfig>
NYBBLE_DEVICE void run_token(const CrossEntropyConfig::Arguments& arguments) {
  constexpr int kDType = kConfig.dtype;
  const i64 token = block_index();
  const i64 offset =
      token / arguments.inner_tokens * arguments.outer_stride + token % arguments.inner_tokens * arguments.inner_stride;
  const PlainView row{static_cast<u8*>(arguments.logits) + offset * element_bytes(kDType), 1, arguments.classes, 0, 1};
  const i64 target = arguments.targets[token];
  if constexpr (kConfig.operation == CrossEntropyConfig::kGradients) {
    u8* out = static_cast<u8*>(arguments.grad_logits) + token * row.cols * element_bytes(kDType);
    if (target != arguments.ignored) {
      gradient_of_token<kDType>(arguments, row, target, out);
      return;
    }
    for (i64 col = thread_index(); col < row.cols; col += kThreads) {
      store_value<kDType>({out, 1, row.cols, 0, 1}, 0, col, 0);
    }
  } else if (target != arguments.ignored) {
    loss_of_token<kDType>(arguments, row, target);
  } else if (thread_index() == 0) {
    arguments.losses[token] = arguments.normalizers[2 * token] = arguments.normalizers[2 * token + 1] = 0;
  }
}

template <CrossEntropyConfig kConfig>
NYBBLE_DEVICE void cross_entropy(const CrossEntropyConfig::Arguments& arguments) {
  if constexpr (kConfig.operation == CrossEntropyConfig::kMean) {
    mean_of_losses(arguments);
  } else {
    run_token<kConfig>(arguments);
  }
}

}  // namespace nybble::cuda
