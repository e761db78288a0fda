// Activations and gates, fused with quantization. Tensors are float32, bfloat16 or float16 in any mix and with any
// strides. Arithmetic is float32, each result is rounded once, and the number of threads changes no bit.
#pragma once

#include "nybble/numerics/activation.h"
#include "nybble/outputs.h"

namespace nybble {

class ElementwiseFunction;

/// Turns a gated SiLU into gpt-oss's: a sigmoid(alpha a) (b + linear_offset), after capping `a` above at `limit` and
/// clamping `b` to +-`limit`.
struct GateClamp {
  float limit = 7;
  float alpha = 1.702F;
  float linear_offset = 1;

  bool operator==(const GateClamp&) const = default;
};

struct Nonlinearity {
  Activation activation = Activation::kIdentity;
  /// Gives activation(a) * b, where `a` is the first half of the last dimension and `b` the second.
  bool gated = false;
  std::optional<GateClamp> clamp;
  /// Stands in for `activation`. If `gated`, it has two arguments and the result is function(a, b).
  const ElementwiseFunction* function = nullptr;

  bool operator==(const Nonlinearity&) const = default;
};

NYBBLE_API Outputs activation_forward(const Context& ctx, const TensorView& x, const Nonlinearity& nonlinearity,
                                      const OutputRequest& request = {});

/// The gradient of `x`, the input of the forward pass. If a linear layer made `x`, the quantized copies are what its
/// backward pass multiplies, and the row sum is the gradient of its bias.
NYBBLE_API Outputs activation_backward(const Context& ctx, const TensorView& grad_output, const TensorView& x,
                                       const Nonlinearity& nonlinearity, const OutputRequest& request = {});

}  // namespace nybble
