// What a fused operation makes of its values while they are still in cache or on chip.
#pragma once

#include "nybble/quantize.h"

namespace nybble {

/// Values are rounded to `dtype` first, so a quantized copy has the bits that `quantize` gives for the plain result.
struct OutputRequest {
  bool plain = true;
  std::optional<DType> dtype;  ///< by default the input's
  std::optional<Scheme> rowwise;
  std::optional<Scheme> columnwise;
  QuantizeOptions quantize;
  std::optional<DType> row_sum;  ///< set it to get the sum over all rows: the gradient of a bias
};

/// Each is present if it was requested. `plain` keeps the input's leading dimensions, while the quantized copies are
/// matrices with one row for each token. Under a symmetric scheme in the plain layout, those two share their memory.
struct Outputs {
  std::optional<Tensor> plain;
  std::optional<QuantizedTensor> rowwise;
  std::optional<QuantizedTensor> columnwise;
  std::optional<Tensor> row_sum;
};

/// The outputs of `x` itself: a gradient's quantized copies and its bias gradient, say, from one reading of it.
/// `request.plain` asks for a copy.
NYBBLE_API Outputs make_outputs(const Context& ctx, const TensorView& x, const OutputRequest& request);

}  // namespace nybble
