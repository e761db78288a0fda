// What a device provides. Operations have checked every argument and allocated every result before they call it, and
// the leading dimensions of each plain input merge into rows (see `merge_rows`).
#pragma once

#include <span>

#include "core/dispatch.h"
#include "nybble/codec.h"
#include "nybble/delayed_scaling.h"
#include "nybble/gemm.h"
#include "nybble/quantize.h"

namespace nybble {

/// Between contiguous tensors, one of which is on the host. Returns once the host's can be reused or read.
NYBBLE_BACKEND_FUNCTION(void, transfer, const TensorView& from, const TensorView& to);
/// The one call that takes any strides.
NYBBLE_BACKEND_FUNCTION(void, copy, const TensorView& x, const TensorView& out);

/// Each returns false if it met a value that the format cannot hold.
NYBBLE_BACKEND_FUNCTION(bool, encode, const TensorView& x, Format format, const EncodeOptions& options,
                        const TensorView& out);
NYBBLE_BACKEND_FUNCTION(bool, decode, const TensorView& codes, Format format, const TensorView& out);

NYBBLE_BACKEND_FUNCTION(void, amax, const TensorView& x, const TensorView& out);
/// Fills one or two tensors from `x`.
NYBBLE_BACKEND_FUNCTION(void, quantize, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                        const QuantizeOptions& options);
NYBBLE_BACKEND_FUNCTION(void, dequantize, const QuantizedTensor& q, const TensorView& out);
/// Fills `out.data` alone.
NYBBLE_BACKEND_FUNCTION(void, transpose_codes, const QuantizedTensor& q, const QuantizedTensor& out);
NYBBLE_BACKEND_FUNCTION(void, global_multiplier, const GlobalScale& global, float range, const TensorView& out);
NYBBLE_BACKEND_FUNCTION(void, update_delayed_scales, std::span<const DelayedUpdate> updates,
                        const DelayedScaling& settings);

NYBBLE_BACKEND_FUNCTION(void, sum_rows, const TensorView& x, const TensorView& out);

/// What delayed scaling aims an amax at.
inline float delayed_target(Format format, const DelayedScaling& settings) {
  return numerics::spec(format).max * numerics::power_of_two(-settings.margin);
}

/// Transformer Engine's block kernels stand in for an overflowing multiplier with the input type's largest value.
inline float largest_multiplier(const Scheme& scheme, DType input) {
  return input == DType::kBFloat16 && scheme.block.along != Block::kWhole ? numerics::kBFloat16Max
                                                                          : numerics::kFloat32Max;
}

}  // namespace nybble
