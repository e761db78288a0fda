// Quantization. Inputs are float32, bfloat16 or float16 with any strides, and results are the same bits on every
// instruction set and with any number of threads.
#pragma once

#include "nybble/quantized_tensor.h"

namespace nybble {

/// The largest magnitude in `x`, as a float32 scalar. 0 if `x` is empty, NaN if it holds a NaN.
NYBBLE_API Tensor amax(const Context& ctx, const TensorView& x);

/// Delayed scaling: the scale comes from earlier steps, so an Inf or a NaN gets a NaN code instead of a NaN scale.
/// It needs a scheme with one float32 scale a tensor.
struct DelayedScale {
  TensorView multiplier;           ///< one float32
  std::optional<TensorView> amax;  ///< one float32, raised in place to the amax of the input
};

/// A scale that was fixed beforehand, in the place of the one that an amax would give: the float32 scale of a tensor or
/// row under rule `kExact`, or the global scale under rule `kNvfp4`. Larger values saturate. An Inf or a NaN gets a NaN
/// code under the former, and a NaN scale for its block under the latter.
struct CalibratedScale {
  TensorView values;  ///< float32: one, or one for each row if the scheme's scale is a row's
  GlobalForm form = GlobalForm::kMultiplier;
};

struct QuantizeOptions {
  std::uint64_t seed = 0;  ///< of stochastic rounding; give each call its own
  std::optional<DelayedScale> delayed;
  /// Eight uint8 on the device, added to `seed` as one integer. A CUDA graph freezes `seed`, but reads these anew.
  std::optional<TensorView> seed_offset;
  /// Gives a matrix the layout that products on this device read fastest, `gemm_layout(ctx)`.
  bool for_gemm = false;
  std::optional<CalibratedScale> calibrated;  ///< for copies by rows
};

NYBBLE_API Layout gemm_layout(const Context& ctx);

NYBBLE_API QuantizedTensor quantize(const Context& ctx, const TensorView& x, const Scheme& scheme,
                                    Axis axis = Axis::kRow, const QuantizeOptions& options = {});

/// Both copies of `x`, each from the original values, in one pass (after one for amaxes, if a scheme needs it).
NYBBLE_API QuantizedPair quantize_both(const Context& ctx, const TensorView& x, const Scheme& rowwise,
                                       const Scheme& columnwise, const QuantizeOptions& options = {});

/// The values that `q` stands for, computed in float32 and rounded to `dtype`. A Hadamard transform is undone.
NYBBLE_API Tensor dequantize(const Context& ctx, const QuantizedTensor& q, DType dtype = DType::kFloat32);

/// `q` with its last two dimensions exchanged. The scales follow their elements, so no value changes.
NYBBLE_API QuantizedTensor transpose(const Context& ctx, const QuantizedTensor& q);

/// The float32 factors that the global scale of `q` stands for, whatever its form.
NYBBLE_API std::optional<Tensor> global_multiplier(const Context& ctx, const QuantizedTensor& q);

}  // namespace nybble
