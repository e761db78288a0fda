// Runs of a collective's messages, to and from registers.
#pragma once

#include "cuda/kernels/collective_arguments.h"
#include "cuda/kernels/memory.h"
#include "nybble/numerics/hadamard.h"

namespace nybble::cuda {

NYBBLE_DEVICE float to_float16(float x) { return from_float16(round_pair<kFloat16>(x, 0)); }

template <Format kFormat>
NYBBLE_DEVICE void decode_codes(const CodeRun& codes, Run& values) {
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; i += 2) {
    decode_pair<kFormat>(codes.words[i / 4] >> (i % 4 * 8), values[i], values[i + 1]);
  }
}

/// Codes with no scale, as `nybble::encode` makes them.
template <Format kFormat>
NYBBLE_DEVICE CodeRun encode_codes(const Run& values) {
  CodeRun codes{};
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const u32 code = kFormat == Format::kE4M3B15 ? numerics::saturate_e4m3b15(values[i])
                                                 : numerics::encode(numerics::spec(kFormat), values[i], true);
    codes.words[i / 4] |= code << (i % 4 * 8);
  }
  return codes;
}

/// Makes `values` what a quantizer casts, and returns the bits of their amax.
template <bool kHadamard>
NYBBLE_DEVICE u32 prepare(Run& values) {
  if constexpr (kHadamard) {
    numerics::hadamard(values);
  }
  u32 amax = 0;
  NYBBLE_UNROLL
  for (float& value : values) {
    value = kHadamard ? numerics::from_bfloat16(numerics::to_bfloat16(value)) : value;
    amax = numerics::larger(amax, numerics::magnitude_bits(value));
  }
  return amax;
}

/// The values behind scaled codes.
template <WireConfig kWire>
NYBBLE_DEVICE void restore(const CodeRun& codes, u32 stored, float global, const WireLayout& layout, Run& values) {
  constexpr Encoding e = kWire.encoding;
  float factor = e.scale_format == kAbsent ? numerics::from_bits(stored)
                                           : numerics::decode(static_cast<Format>(e.scale_format), stored);
  if constexpr (e.global_form != kAbsent) {
    factor = numerics::apply_global(factor, global, static_cast<GlobalForm>(e.global_form),
                                    layout.scale_max * e.element().max);
  }
  decode_codes<static_cast<Format>(e.format)>(codes, values);
  NYBBLE_UNROLL
  for (float& value : values) {
    value *= factor;
  }
  if constexpr (kWire.hadamard != 0) {
    numerics::inverse_hadamard(values);
  }
}

NYBBLE_DEVICE QuantizedView scales_of(const u8* message, const WireLayout& layout) {
  return {.scales = const_cast<u8*>(message) + layout.scales_offset, .scale_block_stride = 1};
}

template <WireConfig kWire>
NYBBLE_DEVICE void load_message(const u8* message, const WireLayout& layout, i64 first, i64 count, Run& values) {
  constexpr Encoding e = kWire.encoding;
  if constexpr (kWire.scaled != 0) {
    restore<kWire>(load_codes<e.is_packed()>(message, first, layout.codes),
                   load_stored_scale<e>(scales_of(message, layout), 0, first),
                   e.global_form != kAbsent ? *reinterpret_cast<const float*>(message + layout.global_offset) : 1.0F,
                   layout, values);
  } else if constexpr (kWire.dtype == kCodes) {
    decode_codes<static_cast<Format>(e.format)>(load_codes<false>(message, first, count), values);
  } else {
    load_run<kWire.dtype>({const_cast<u8*>(message), 1, count, 0, 1}, 0, first, values);
  }
}

template <WireConfig kWire>
NYBBLE_DEVICE void store_message(u8* message, const WireLayout& layout, i64 first, const CodeRun& codes, u32 stored,
                                 float global) {
  constexpr Encoding e = kWire.encoding;
  store_codes<e.is_packed()>(message, first, layout.codes, codes);
  if (const i64 block = first >> e.along_shift; block << e.along_shift == first) {
    store_scale<e>(scales_of(message, layout), 0, block, stored);
  }
  if (e.global_form != kAbsent && first == 0) {
    *reinterpret_cast<float*>(message + layout.global_offset) = global;
  }
}

/// Stores the part of the run that is among the `count` elements, with no scale.
template <WireConfig kWire>
NYBBLE_DEVICE void store_plain(void* out, i64 first, i64 count, const Run& values) {
  if constexpr (kWire.dtype == kCodes) {
    store_codes<false>(static_cast<u8*>(out), first, count,
                       encode_codes<static_cast<Format>(kWire.encoding.format)>(values));
  } else {
    store_run<kWire.dtype>({out, 1, count, 0, 1}, 0, first, values);
  }
}

}  // namespace nybble::cuda
