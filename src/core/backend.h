// What a device provides. Operations have checked every argument and allocated every result before they call it, and
// the leading dimensions of each plain input merge into rows (see `merge_rows`).
#pragma once

#include <span>

#include "nybble/codec.h"
#include "nybble/delayed_scaling.h"
#include "nybble/gemm.h"
#include "nybble/quantize.h"

namespace nybble {

struct Backend {
  /// The one call that takes any strides.
  void (*copy)(const Context& ctx, const TensorView& x, const TensorView& out);

  /// Each returns false if it met a value that the format cannot hold.
  bool (*encode)(const Context& ctx, const TensorView& x, Format format, const EncodeOptions& options,
                 const TensorView& out);
  bool (*decode)(const Context& ctx, const TensorView& codes, Format format, const TensorView& out);

  void (*amax)(const Context& ctx, const TensorView& x, const TensorView& out);
  /// Fills one or two tensors from `x`.
  void (*quantize)(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                   const QuantizeOptions& options);
  void (*dequantize)(const Context& ctx, const QuantizedTensor& q, const TensorView& out);
  /// Fills `out.data` alone.
  void (*transpose_codes)(const Context& ctx, const QuantizedTensor& q, const QuantizedTensor& out);
  void (*global_multiplier)(const Context& ctx, const GlobalScale& global, float range, const TensorView& out);
  void (*update_delayed_scale)(const Context& ctx, const TensorView& history, const TensorView& multiplier,
                               float target, AmaxAlgorithm algorithm);

  /// Both operands have had a Hadamard transform along the summed dimension, or neither has had one at all.
  void (*gemm)(const Context& ctx, const Operand& a, const Operand& w, const std::optional<TensorView>& bias,
               const TensorView& out);
  void (*sum_rows)(const Context& ctx, const TensorView& x, const TensorView& out);
};

}  // namespace nybble
