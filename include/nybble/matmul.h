// The general matrix product: batches, groups, split precision and fused epilogues.
#pragma once

#include <string_view>

#include "nybble/gemm.h"
#include "nybble/numerics/activation.h"
#include "nybble/numerics/split.h"
#include "nybble/quantize.h"

namespace nybble {

class ElementwiseFunction;

/// In float32, `z = alpha * (a @ b) + beta * c + bias`, and the result is `activation(z)`, rounded once.
/// All tensors but `bias_grad` take any strides. An output may share memory with any input.
struct MatmulOptions {
  float alpha = 1;
  std::optional<TensorView> alphas;  ///< multiply `alpha`: one value on the device, or one for each column
  std::optional<TensorView> c;       ///< broadcasts to the result. It is not read if `beta` is 0
  std::optional<float> beta;         ///< needed with `c`
  std::optional<TensorView> bias;    ///< [N], or [batch..., N], or [groups, N]
  Activation activation = Activation::kIdentity;
  const ElementwiseFunction* function = nullptr;  ///< of one argument, in the place of `activation`
  std::optional<Precision> precision;             ///< needs a float32 operand, and leaves other operands as they are

  std::optional<TensorView> out;
  std::optional<DType> out_dtype;  ///< by default that of `out`, or else the type of `a` or of its source
  std::optional<TensorView> aux;   ///< receives `z`
  bool backward = false;           ///< reads `aux` instead, and gives `z * activation'(aux)`
  std::optional<TensorView> amax;  ///< one float32, which receives the largest magnitude before rounding
  /// Receives the result summed over rows, before rounding. It has one of the shapes of `bias`.
  std::optional<TensorView> bias_grad;

  /// Cuts the rows of a matrix `a` into runs, of which run g is multiplied by `b[g]`. They are on the host.
  std::optional<std::span<const std::int64_t>> group_sizes;
  std::string_view solution;  ///< forces one, as `tuning::explain` spells it
  NarrowCores narrow_cores = NarrowCores::kAuto;
};

/// `a` [..., M, K] times `b` [..., K, N], each plain or quantized. Leading dimensions broadcast, and a vector counts as
/// one row of `a` or one column of `b`. On a CPU, neither threads nor tuning change a bit of the result.
NYBBLE_API Tensor matmul(const Context& ctx, const Operand& a, const Operand& b, const MatmulOptions& options = {});

/// The same, with the float32 result quantized by rows.
NYBBLE_API QuantizedTensor matmul_quantized(const Context& ctx, const Operand& a, const Operand& b,
                                            const Scheme& scheme, const MatmulOptions& options = {},
                                            const QuantizeOptions& quantize_options = {});

/// `out = a @ w.T + bias` for matrices, or with `accumulate` `out += ...`. `out` overlaps no input of any product.
struct Product {
  Operand a;
  Operand w;
  TensorView out;
  std::optional<TensorView> bias;
  bool accumulate = false;
};

/// Runs products of any sizes, empty ones too, as one job.
NYBBLE_API void linear_each(const Context& ctx, std::span<const Product> products,
                            NarrowCores narrow_cores = NarrowCores::kAuto);

}  // namespace nybble
