// Norms over the last dimension, fused with quantization. Tensors are float32, bfloat16 or float16 in any mix and with
// any strides. Arithmetic is float32, each result is rounded once, and the number of threads changes no bit.
#pragma once

#include "nybble/outputs.h"

namespace nybble {

enum class NormKind : std::uint8_t {
  kLayer,  ///< (x - mean) / sqrt(variance + eps)
  kRms,    ///< x / sqrt(mean(x^2) + eps)
  kL2      ///< x / sqrt(sum(x^2) + eps)
};

struct Norm {
  NormKind kind = NormKind::kLayer;
  float eps = 1e-5F;
  std::optional<TensorView> weight;  ///< [features]
  std::optional<TensorView> bias;    ///< [features]; the backward pass does not read it
  bool zero_centered_gamma = false;  ///< multiply by 1 + weight
};

struct NormResult {
  Outputs outputs;
  /// Float32 [tokens, 2], for the backward pass: each row's mean (0 unless a layer norm) and the factor that scaled it.
  Tensor statistics;
};

struct NormBackwardOptions {
  std::optional<TensorView> extra_grad_output;  ///< added to `grad_output`: from a second use of the output
  std::optional<TensorView> residual_grad;      ///< added to the input's gradient: from a second use of the input
  std::optional<DType> input_dtype;             ///< of its gradient; by default the input's
  std::optional<DType> weight_dtype;            ///< set it to get the weight's gradient
  std::optional<DType> bias_dtype;              ///< likewise
};

struct NormGradients {
  Tensor input;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
};

NYBBLE_API NormResult norm_forward(const Context& ctx, const TensorView& x, const Norm& norm,
                                   const OutputRequest& request = {});

/// `x`, `statistics` and `norm` are those of the forward pass. Every gradient that comes in has the shape of `x`.
NYBBLE_API NormGradients norm_backward(const Context& ctx, const TensorView& grad_output, const TensorView& x,
                                       const TensorView& statistics, const Norm& norm,
                                       const NormBackwardOptions& options = {});

}  // namespace nybble
