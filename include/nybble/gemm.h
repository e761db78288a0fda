// Matrix products of plain and quantized operands.
#pragma once

#include "nybble/quantized_tensor.h"

namespace nybble {

/// A plain or quantized tensor, borrowed for one call.
class NYBBLE_API Operand {
 public:
  Operand(const TensorView& plain) : plain_(plain) {}                    // NOLINT(google-explicit-constructor)
  Operand(const QuantizedTensor& quantized) : quantized_(&quantized) {}  // NOLINT(google-explicit-constructor)

  /// The transpose of a matrix. Nothing is copied.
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

struct GemmOptions {
  std::optional<TensorView> bias;  ///< one value for each row of `w`
  std::optional<DType> out_dtype;  ///< by default the type of `a`, or of its source
};

/// `a @ w.T + bias` for `a` of shape [..., K] and `w` of shape [N, K]. No operand is rounded, sums are float32, and
/// the result is rounded once. The number of threads does not change it.
NYBBLE_API Tensor linear(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options = {});

/// The sum of `x` over all dimensions but the last, taken in float32: the gradient of a bias.
NYBBLE_API Tensor sum_rows(const Context& ctx, const TensorView& x, DType out_dtype);

}  // namespace nybble
