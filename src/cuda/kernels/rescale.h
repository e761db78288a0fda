// Scales in the layout, block size and format that a tensor core wants. Padding gets zeros.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

/// One scale for a whole line of MXFP4: 2^-6 of its largest, which puts 6 on E4M3's 384. A warp takes a line.
template <RescaleConfig kConfig>
NYBBLE_DEVICE void regroup(const QuantizedView& from, const QuantizedView& to) {
  constexpr int kShift = kConfig.from.along_shift;
  const i64 line = global_thread_index() / kWarp;
  u32 largest = 0;
  for (i64 block = thread_index() % kWarp; line < from.lines && block << kShift < from.depth; block += kWarp) {
    largest = numerics::larger(largest, load_stored_scale<kConfig.from>(from, line, block << kShift));
  }
  largest = lanes_max<kWarp>(largest);
  if (thread_index() % kWarp == 0 && line < to.scale_lines) {
    const u32 code = largest == numerics::kE8M0Nan ? largest : numerics::larger(largest, 7U) - 6;
    store_scale<kConfig.to>(to, line, 0, numerics::to_bits(numerics::decode_e8m0(code)));
  }
}

template <RescaleConfig kConfig>
NYBBLE_DEVICE void rescale(const RescaleConfig::Arguments& arguments) {
  constexpr Encoding kFrom = kConfig.from;
  constexpr Encoding kTo = kConfig.to;
  const QuantizedView& to = arguments.to;
  if constexpr (kTo.along_shift > kFrom.along_shift) {
    regroup<kConfig>(arguments.from, to);
  } else {
    const i64 scale_line = global_thread_index() / to.scale_blocks;
    const i64 block = global_thread_index() % to.scale_blocks;
    if (scale_line >= to.scale_lines) {
      return;
    }
    const i64 line = scale_line << kTo.scale_line_shift();
    const i64 depth = block << kTo.along_shift;
    u32 stored = 0;
    if (line < arguments.from.lines && depth < arguments.from.depth) {
      stored = load_stored_scale<kFrom>(arguments.from, line, depth);
      if constexpr (kFrom.scale_format != kTo.scale_format) {  // a float32 power of two
        stored = numerics::encode_e8m0(numerics::from_bits(stored), ExponentRounding::kDown);
      }
    }
    store_scale<kTo>(to, scale_line, block, stored);
  }
}

}  // namespace nybble::cuda
