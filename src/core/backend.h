// What a device provides. Operations have checked every argument and allocated every result before they call it, and
// the leading dimensions of each plain input merge into rows (see `merge_rows`).
#pragma once

#include <span>
#include <type_traits>

#include "nybble/codec.h"
#include "nybble/delayed_scaling.h"
#include "nybble/gemm.h"
#include "nybble/quantize.h"

namespace nybble {

struct Backend {
  Layout gemm_layout;

  /// Between contiguous tensors, one of which is on the host. Returns once the host's can be reused or read.
  void (*transfer)(const Context& ctx, const TensorView& from, const TensorView& to);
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
  void (*update_delayed_scales)(const Context& ctx, std::span<const DelayedUpdate> updates,
                                const DelayedScaling& settings);

  /// Both operands have had a Hadamard transform along the summed dimension, or neither has had one at all.
  void (*gemm)(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options,
               const TensorView& out);
  void (*sum_rows)(const Context& ctx, const TensorView& x, const TensorView& out);
};

/// Declares a function for each entry, in the namespace of a back end, and `kBackend`, the table of them.
#define NYBBLE_DECLARE_BACKEND(layout)                                                   \
  std::remove_pointer_t<decltype(Backend::transfer)> transfer;                           \
  std::remove_pointer_t<decltype(Backend::copy)> copy;                                   \
  std::remove_pointer_t<decltype(Backend::encode)> encode;                               \
  std::remove_pointer_t<decltype(Backend::decode)> decode;                               \
  std::remove_pointer_t<decltype(Backend::amax)> amax;                                   \
  std::remove_pointer_t<decltype(Backend::quantize)> quantize;                           \
  std::remove_pointer_t<decltype(Backend::dequantize)> dequantize;                       \
  std::remove_pointer_t<decltype(Backend::transpose_codes)> transpose_codes;             \
  std::remove_pointer_t<decltype(Backend::global_multiplier)> global_multiplier;         \
  std::remove_pointer_t<decltype(Backend::update_delayed_scales)> update_delayed_scales; \
  std::remove_pointer_t<decltype(Backend::gemm)> gemm;                                   \
  std::remove_pointer_t<decltype(Backend::sum_rows)> sum_rows;                           \
  inline constexpr Backend kBackend = {layout,                                           \
                                       transfer,                                         \
                                       copy,                                             \
                                       encode,                                           \
                                       decode,                                           \
                                       amax,                                             \
                                       quantize,                                         \
                                       dequantize,                                       \
                                       transpose_codes,                                  \
                                       global_multiplier,                                \
                                       update_delayed_scales,                            \
                                       gemm,                                             \
                                       sum_rows}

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
