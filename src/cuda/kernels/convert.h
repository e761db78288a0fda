// Codes to values, for `dequantize` and for products in a wider type; and to other codes, for other tensor cores.
#pragma once

#include "cuda/kernels/stack.h"
#include "nybble/numerics/hadamard.h"

namespace nybble::cuda {

/// The values of nybble::Scaling.
inline constexpr int kNoScales = 0;
inline constexpr int kAllScales = 2;

template <ConvertConfig kConfig>
NYBBLE_DEVICE float factor_at(const QuantizedView& q, i64 line, i64 depth) {
  if (kConfig.scaling == kNoScales || line >= q.lines || depth >= q.depth) {
    return 1;
  }
  const float scale = load_scale<kConfig.from>(q, line, depth);
  return kConfig.scaling == kAllScales ? with_global<kConfig.from>(q, line, scale) : scale;
}

/// Decodes and scales the codes at (`row`, `col`) of the stored matrix.
template <ConvertConfig kConfig>
NYBBLE_DEVICE void decode_run(const QuantizedView& q, const CodeRun& codes, i64 row, i64 col, Run& values) {
  constexpr bool kLineMajor = kConfig.from.line_major != 0;
  const float shared = kLineMajor ? factor_at<kConfig>(q, row, col) : 1;
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; i += 2) {
    decode_pair<static_cast<Format>(kConfig.from.format)>(codes.words[i / 4] >> (i % 4 * 8), values[i], values[i + 1]);
  }
  // Padding must stay zero under a NaN scale too.
  const i64 present = (kLineMajor ? q.depth : q.lines) - col;
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    values[i] *= i >= present ? 0.0F : (kLineMajor ? shared : factor_at<kConfig>(q, col + i, row));
  }
}

/// A Hadamard run that goes down a column: each thread takes one.
template <ConvertConfig kConfig>
NYBBLE_DEVICE void undo_hadamard_down(const ConvertConfig::Arguments& arguments) {
  constexpr Encoding kFrom = kConfig.from;
  const QuantizedView& q = arguments.q;
  const i64 line = global_thread_index() % q.lines;
  const i64 depth = global_thread_index() / q.lines * kRun;
  if (depth >= q.depth) {
    return;
  }
  Run values;
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    const u32 code = load_code<kFrom.is_packed()>(q.codes + (depth + i) * q.pitch, line);
    values[i] = numerics::decode(kFrom.element(), code) * factor_at<kConfig>(q, line, depth);
  }
  numerics::inverse_hadamard(values);
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    if (depth + i < arguments.out.rows) {
      store_value<kConfig.to_dtype>(arguments.out, depth + i, line, values[i]);
    }
  }
}

/// E4M3 codes for the values. Regrouping can lose the smallest of them, and counts those.
template <ConvertConfig kConfig>
NYBBLE_DEVICE CodeRun to_e4m3(const ConvertConfig::Arguments& arguments, i64 row, i64 col, const CodeRun& from) {
  Run values;
  decode_run<kConfig>(arguments.q, from, row, col, values);
  float factor = 1;
  if (kConfig.regrouped != 0 && row < arguments.q.lines && col < arguments.q.depth) {
    factor = load_scale<kConfig.from>(arguments.q, row, col) / arguments.line_scales[row];
    factor = numerics::is_finite(factor) ? factor : 0;  // the line's scale carries the NaN
  }
  CodeRun codes{};
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; i += 2) {
    codes.words[i / 4] |= saturate_pair<Format::kE4M3>(values[i] * factor, values[i + 1] * factor) << (i % 4 * 8);
  }
  if (kConfig.regrouped != 0 && factor < 0x1p-8F && numerics::is_finite(arguments.line_scales[row])) {
    u64 changed = 0;
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      const float kept = numerics::decode(Format::kE4M3, code_at(codes, i));
      changed += kept != values[i] * factor || (kept == 0 && values[i] != 0) ? 1 : 0;
    }
    if (changed != 0) {
      atomic_add(arguments.inexact, changed);
    }
  }
  return codes;
}

template <ConvertConfig kConfig>
NYBBLE_DEVICE void convert(const ConvertConfig::Arguments& arguments) {
  constexpr Encoding kFrom = kConfig.from;
  const PlainView& out = arguments.out;
  const QuantizedView& q = arguments.q;
  if constexpr (kConfig.undo_hadamard != 0 && kFrom.line_major == 0) {
    undo_hadamard_down<kConfig>(arguments);
    return;
  }
  const auto [matrix, row, col] = RunPlace(out);
  if (matrix != 0) {
    return;
  }
  const bool inside = row < (kFrom.line_major != 0 ? q.lines : q.depth);
  const i64 cols = inside ? (kFrom.line_major != 0 ? q.depth : q.lines) : 0;
  const CodeRun codes = load_codes<kFrom.is_packed()>(q.codes + row * q.pitch, col, cols);
  if constexpr (kConfig.to_dtype != kCodes) {
    Run values;
    decode_run<kConfig>(q, codes, row, col, values);
    if constexpr (kConfig.undo_hadamard != 0) {
      numerics::inverse_hadamard(values);
    }
    store_run<kConfig.to_dtype>(out, row, col, values);
  } else if constexpr (kConfig.to_format == kFrom.format) {
    store_codes<kFrom.is_packed()>(address_of<kCodes>(out, row, 0), col, out.cols, codes);
  } else {
    store_codes<false>(address_of<kCodes>(out, row, 0), col, out.cols, to_e4m3<kConfig>(arguments, row, col, codes));
  }
}

}  // namespace nybble::cuda
