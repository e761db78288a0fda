// Optimizer steps over many tensors in one call. Arithmetic is float32, with the same bits on every device.
#pragma once

#include <optional>
#include <span>

#include "nybble/context.h"

namespace nybble {

/// One parameter's tensors: contiguous, of one size, and each float32, bfloat16 or float16.
struct ParameterUpdate {
  TensorView values;  ///< updated in place
  TensorView gradient;
  std::optional<TensorView> first_moment;   ///< likewise; for SGD, the momentum
  std::optional<TensorView> second_moment;  ///< likewise; for Adam alone
  std::optional<TensorView> rounded_copy;   ///< gets the new values, where `values` is a master copy
};

struct AdamOptions {
  double learning_rate = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0;
  bool decoupled_decay = true;       ///< AdamW; or else the decay is added to the gradient
  std::optional<std::int64_t> step;  ///< from 1, for the bias correction; leave it out for none
  double gradient_scale = 1;         ///< multiplies each gradient first
};

struct SgdOptions {
  double learning_rate = 1e-3;
  double momentum = 0;  ///< above 0, every update needs a `first_moment`
  double dampening = 0;
  double weight_decay = 0;
  bool decoupled_decay = false;  ///< keeps the decay out of the momentum
  bool nesterov = false;
  double gradient_scale = 1;
};

/// Both check every argument before they change anything.
NYBBLE_API void adam_step(const Context& ctx, std::span<const ParameterUpdate> updates, const AdamOptions& options);
NYBBLE_API void sgd_step(const Context& ctx, std::span<const ParameterUpdate> updates, const SgdOptions& options);

}  // namespace nybble
