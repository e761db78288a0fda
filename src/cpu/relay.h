// The vector kernels of a relay.
#pragma once

#include "core/relay.h"

namespace nybble::cpu {

/// The `count` elements from `first` on, a multiple of `kFrame`, of a message of `total` under a scheme.
inline QuantizedMatrix frame_of(const Wire& wire, const std::byte* message, Index total, Index first, Index count) {
  auto* bytes = const_cast<std::byte*>(message);
  const int shift = shift_of(wire.scheme->block.along);
  return {.scheme = *wire.scheme,
          .rows = 1,
          .cols = wire.padded(count),
          .codes = static_cast<std::uint8_t*>(static_cast<void*>(bytes + wire.code_bytes(first))),
          .row_bytes = wire.code_bytes(count),
          .scales = bytes + wire.scales_offset(total) + (first >> shift) * wire.scale_bytes(),
          .scale_rows = 1,
          .scale_cols = ((count - 1) >> shift) + 1,
          .row_shift = wire.has_one_scale() ? kWholeShift : 0,
          .col_shift = shift,
          .globals =
              wire.has_global() ? static_cast<float*>(static_cast<void*>(bytes + wire.global_offset(total))) : nullptr,
          .global_form = wire.global_form()};
}

/// Each takes at most a frame, but for the first. Float buffers are aligned and hold a whole frame.
struct RelayKernels {
  /// All of a relay that sums or averages, in float32, between plain floating-point elements of one type.
  void (*add_plain)(const Relay& work, Index first, Index count);
  void (*reduce)(const Relay& work, Index first, Index count, float* out);
  void (*decode)(const QuantizedMatrix& q, float* out);
  void (*store)(const float* values, Index count, DType dtype, void* out);
};

const RelayKernels& relay_kernels();

}  // namespace nybble::cpu
