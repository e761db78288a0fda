// Matrix products of plain and quantized operands.
#pragma once

#include "nybble/quantized_tensor.h"

namespace nybble {

/// A plain or quantized tensor, borrowed for one call.
class NYBBLE_API Operand {
 public:
  Operand(const TensorView& plain) : plain_(plain) {}                    // NOLINT(google-explicit-constructor)
  Operand(const QuantizedTensor& quantized) : quantized_(&quantized) {}  // NOLINT(google-explicit-constructor)

  /// With the last two dimensions exchanged. Nothing is copied.
  [[nodiscard]] Operand transposed() const;

  [[nodiscard]] Shape shape() const;
  [[nodiscard]] DType dtype() const { return quantized_ != nullptr ? quantized_->dtype : plain_.dtype; }
  [[nodiscard]] Device device() const { return quantized_ != nullptr ? quantized_->device() : plain_.device; }

  /// The tensor as it is stored. `quantized()` is null for a plain one.
  [[nodiscard]] const TensorView& plain() const { return plain_; }
  [[nodiscard]] const QuantizedTensor* quantized() const { return quantized_; }
  [[nodiscard]] bool is_transposed() const { return transposed_; }

 private:
  TensorView plain_;
  const QuantizedTensor* quantized_ = nullptr;
  bool transposed_ = false;
};

/// When a GPU may use its FP8 and FP4 tensor cores. They take the operands as they are, but may keep fewer bits of a
/// partial sum than float32 has. On a CPU this is a hint that does nothing.
enum class NarrowCores : std::uint8_t {
  kAuto,    ///< wherever they hold both operands exactly
  kNever,   ///< decode to bfloat16 instead
  kRegroup  ///< also for MXFP4 on sm_89 and sm_90, as E4M3 with a scale a line; see `cuda::inexact_elements`
};

struct GemmOptions {
  std::optional<TensorView> bias;  ///< one value for each row of `w`
  std::optional<DType> out_dtype;  ///< by default the type of `a`, or of its source
  NarrowCores narrow_cores = NarrowCores::kAuto;
};

/// `a @ w.T + bias` for `a` of shape [..., K] and `w` of shape [N, K]. No operand is rounded, sums are float32 (but
/// see NarrowCores), and the result is rounded once. The number of threads does not change it.
NYBBLE_API Tensor linear(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options = {});

/// The sum of `x` over all dimensions but the last, taken in float32: the gradient of a bias.
NYBBLE_API Tensor sum_rows(const Context& ctx, const TensorView& x, DType out_dtype);

}  // namespace nybble
