// The cross entropy of logits and class numbers. It computes in float32, and keeps two floats a token for backward.
#pragma once

#include <span>

#include "nybble/context.h"

namespace nybble {

struct CrossEntropyTargets {
  /// One for each token, in the memory of the context's device. One that is neither a class nor `ignored` throws
  /// ValueError on a CPU. On a GPU, where asking would stall the stream, it gets a NaN loss and NaN gradients.
  std::span<const std::int64_t> classes;
  std::int64_t ignored = -100;  ///< gives a loss and gradients of 0
  float smoothing = 0;          ///< the share of the target that is spread evenly over all classes
  bool mean = false;            ///< asks for one loss: the mean over the tokens that are not ignored, or 0
};

struct CrossEntropyResult {
  Tensor losses;  ///< float32 [...], or a scalar for the mean
  /// Float32: each token's largest logit and its sum of exp(logit - largest), and then any mean's divisor.
  Tensor normalizers;
};

/// `logits` is [..., classes]. Up to three dimensions are read in place if the last is contiguous.
NYBBLE_API CrossEntropyResult cross_entropy(const Context& ctx, const TensorView& logits,
                                            const CrossEntropyTargets& targets);

/// The gradient of the logits, in their type. `grad_losses` is contiguous float32, as many as there were losses.
NYBBLE_API Tensor cross_entropy_backward(const Context& ctx, const TensorView& logits,
                                         const CrossEntropyTargets& targets, const TensorView& normalizers,
                                         const TensorView& grad_losses);

}  // namespace nybble
