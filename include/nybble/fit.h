// Quantization of trained weights, where a smaller error is worth more time. Every result is an ordinary row-wise
// QuantizedTensor. The work is the CPU's: a GPU's tensors go to the host and back, and so get the same bits.
#pragma once

#include <span>

#include "nybble/quantized_tensor.h"

namespace nybble {

struct FitOptions {
  /// Tries scales around the one that the scheme's rule gives each block, and keeps the one with the least squared
  /// error. It needs E8M0 or E4M3 scales.
  bool search = false;
  /// Float32, one for each column, finite and not negative: what the search multiplies that column's errors by.
  std::optional<TensorView> importance;
  /// The amax of the tensors that are to have one global scale, or one scale a tensor, with this one. It counts only
  /// if it is larger than that of `x`.
  float shared_amax = 0;
  /// Float32 scales are rounded up to values of this type before any code is made, so a file can store them in it.
  DType scale_dtype = DType::kFloat32;
};

/// `quantize` along rows, with scales chosen as `options` say. Throws ValueError for an option that `scheme` has no use
/// for, and for stochastic rounding or a Hadamard transform.
NYBBLE_API QuantizedTensor fit(const Context& ctx, const TensorView& x, const Scheme& scheme,
                               const FitOptions& options = {});

/// Columns are rounded one after another, and each makes up for the errors of those before it, as in GPTQ.
struct ErrorFeedback {
  /// Float32 [columns, columns], read below its diagonal. Before column `order[j]` is rounded, it gains
  /// `factors[j][i]` times what rounding took from column `order[i]`, for each i < j.
  TensorView factors;
  /// Each column once.
  std::span<const std::int64_t> order;
};

/// New codes for the matrix `x` under a copy of the scales of `like`, a row-wise tensor of its shape. Values past a
/// scale's range saturate. Throws ValueError if `x` holds a NaN or an Inf, which given scales could not carry.
NYBBLE_API QuantizedTensor recode(const Context& ctx, const TensorView& x, const QuantizedTensor& like,
                                  const std::optional<ErrorFeedback>& feedback = {});

}  // namespace nybble
