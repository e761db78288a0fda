// What a device provides for norms and activations. Every plain tensor that is read is a matrix with contiguous
// columns, and none is empty.
#pragma once

#include "core/destination.h"
#include "core/dispatch.h"
#include "nybble/activation.h"
#include "nybble/norm.h"

namespace nybble {

/// With `grad_output`, the backward pass.
NYBBLE_BACKEND_FUNCTION(void, apply_activation, const TensorView& x, const std::optional<TensorView>& grad_output,
                        const Nonlinearity& nonlinearity, const Destination& destination);

NYBBLE_BACKEND_FUNCTION(void, apply_norm, const TensorView& x, const Norm& norm, const TensorView& statistics,
                        const Destination& destination);

struct NormBackwardInputs {
  TensorView grad_output;
  TensorView x;
  TensorView statistics;
  std::optional<TensorView> extra_grad_output;
  std::optional<TensorView> residual_grad;
};

NYBBLE_BACKEND_FUNCTION(void, differentiate_norm, const NormBackwardInputs& inputs, const Norm& norm,
                        const NormGradients& gradients);

/// What a row's sum of squares is divided by.
inline float norm_divisor(NormKind kind, Index features) {
  return kind == NormKind::kL2 ? 1 : static_cast<float>(features);
}

}  // namespace nybble
