// Quantizing one shard of a matrix so that it gets the codes and scales that it has in the whole. Blocks that lie
// inside the shard need nothing. An amax of the tensor or of a line is measured first, so that the caller can share it.
#pragma once

#include "nybble/outputs.h"

namespace nybble {

/// For each copy, float32 amaxes: one for the tensor, or one for each line. A copy has none if its scheme takes none,
/// if scaling is delayed, or if it shares the memory of the other copy.
struct WideAmaxes {
  std::optional<Tensor> rowwise;
  std::optional<Tensor> columnwise;
};

/// The amaxes that the requested copies of `x` depend on, after any Hadamard transform. They are 0 if `x` is empty.
/// Take their maximum over shards as integers, so that a NaN wins.
NYBBLE_API WideAmaxes wide_amaxes(const Context& ctx, const TensorView& x, const OutputRequest& request);

/// The quantized copies and the row sum of `make_outputs`, with `amaxes` in place of those that `wide_amaxes` gives for
/// the same arguments. Throws ValueError if one of those is missing, or if `request.plain` is set.
NYBBLE_API Outputs quantize_shard(const Context& ctx, const TensorView& x, const OutputRequest& request,
                                  const WideAmaxes& amaxes);

/// The codes and scales of a plain matrix in `gemm_layout(ctx)`, which may be `q` itself.
NYBBLE_API QuantizedTensor to_gemm_layout(const Context& ctx, const QuantizedTensor& q);

}  // namespace nybble
