// Reading and writing runs of values, codes and scales: in whole chunks where alignment allows, else one by one.
#pragma once

#include "cuda/kernels/device.h"

namespace nybble::cuda {

using Run = float[kRun];
/// `kRun` codes, one a byte.
using CodeRun = Chunk;

NYBBLE_DEVICE bool is_aligned(const void* address, u64 bytes = 16) {
  return reinterpret_cast<u64>(address) % bytes == 0;
}

template <int kDType>
NYBBLE_DEVICE u8* address_of(const PlainView& x, i64 row, i64 col) {
  return static_cast<u8*>(x.data) + (row * x.row_stride + col * x.col_stride) * element_bytes(kDType);
}

template <int kDType>
NYBBLE_DEVICE u32 load_bits(const void* address) {
  return kDType == kFloat32 ? *static_cast<const u32*>(address) : *static_cast<const u16*>(address);
}

template <int kDType>
NYBBLE_DEVICE float widen(u32 bits) {
  if constexpr (kDType == kFloat16) {  // the instruction may drop the sign of a NaN, which the CPU keeps
    return numerics::from_bits(numerics::to_bits(from_float16(bits)) | (bits << 16 & numerics::kSignBit));
  }
  return numerics::from_bits(kDType == kFloat32 ? bits : bits << 16);
}

template <int kDType>
NYBBLE_DEVICE float load_value(const PlainView& x, i64 row, i64 col) {
  return widen<kDType>(load_bits<kDType>(address_of<kDType>(x, row, col)));
}

template <int kDType>
NYBBLE_DEVICE void store_value(const PlainView& out, i64 row, i64 col, float value) {
  void* address = address_of<kDType>(out, row, col);
  if constexpr (kDType == kFloat32) {
    *static_cast<float*>(address) = value;
  } else {
    *static_cast<u16*>(address) = static_cast<u16>(round_pair<kDType>(value, 0));
  }
}

/// The bits of the 16 bytes' worth of elements from (`row`, `col`) on, with zeros outside the matrix.
template <int kDType>
NYBBLE_DEVICE Chunk load_chunk(const PlainView& x, i64 row, i64 col) {
  constexpr int kPerWord = 4 / element_bytes(kDType);
  const u8* first = address_of<kDType>(x, row, col);
  if (row < x.rows && col + 4 * kPerWord <= x.cols && x.col_stride == 1 && is_aligned(first)) {
    return *reinterpret_cast<const Chunk*>(first);
  }
  Chunk chunk{};
  NYBBLE_UNROLL
  for (int i = 0; i < 4 * kPerWord; ++i) {
    if (row < x.rows && col + i < x.cols) {
      chunk.words[i / kPerWord] |= load_bits<kDType>(address_of<kDType>(x, row, col + i)) << (i % kPerWord * 16);
    }
  }
  return chunk;
}

/// Widens the chunks that `chunk_at(i)` gives to a run.
template <int kDType, class ChunkAt>
NYBBLE_DEVICE void widen_run(ChunkAt chunk_at, Run& values) {
  constexpr int kPerChunk = 16 / element_bytes(kDType);
  NYBBLE_UNROLL
  for (int c = 0; c < kRun / kPerChunk; ++c) {
    const Chunk chunk = chunk_at(c);
    NYBBLE_UNROLL
    for (int i = 0; i < kPerChunk; ++i) {
      values[c * kPerChunk + i] =
          widen<kDType>(kPerChunk == 4 ? chunk.words[i % 4] : chunk.words[i / 2] >> (i % 2 * 16));
    }
  }
}

template <int kDType>
NYBBLE_DEVICE void load_run(const PlainView& x, i64 row, i64 col, Run& values) {
  widen_run<kDType>([&](int c) { return load_chunk<kDType>(x, row, col + c * (16 / element_bytes(kDType))); }, values);
}

/// Stores the part of the run that is inside `out`.
template <int kDType>
NYBBLE_DEVICE void store_run(const PlainView& out, i64 row, i64 col, const Run& values) {
  constexpr int kPerChunk = 16 / element_bytes(kDType);
  u8* first = address_of<kDType>(out, row, col);
  if (col + kRun <= out.cols && out.col_stride == 1 && is_aligned(first)) {
    NYBBLE_UNROLL
    for (int c = 0; c < kRun / kPerChunk; ++c) {
      Chunk chunk;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (kDType == kFloat32) {
          chunk.words[i] = numerics::to_bits(values[4 * c + i]);
        } else {
          chunk.words[i] = round_pair<kDType>(values[8 * c + 2 * i], values[8 * c + 2 * i + 1]);
        }
      }
      reinterpret_cast<Chunk*>(first)[c] = chunk;
    }
    return;
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    if (col + i < out.cols) {
      store_value<kDType>(out, row, col + i, values[i]);
    }
  }
}

NYBBLE_DEVICE u32 code_at(const CodeRun& codes, int i) { return (codes.words[i / 4] >> (i % 4 * 8)) & 0xFFU; }

template <bool kPacked>
NYBBLE_DEVICE u32 load_code(const u8* row, i64 col) {
  return kPacked ? (row[col >> 1] >> ((col & 1) * 4)) & 0xFU : row[col];
}

NYBBLE_DEVICE CodeRun spread_nibbles(u64 nibbles) {
  CodeRun codes;
  NYBBLE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const u32 four = static_cast<u32>(nibbles >> (16 * i)) & 0xFFFFU;
    const u32 apart = (four | four << 8) & 0x00FF00FFU;
    codes.words[i] = (apart | apart << 4) & 0x0F0F0F0FU;
  }
  return codes;
}

/// The codes of a row of `cols` from `col` on, with zeros past its end.
template <bool kPacked>
NYBBLE_DEVICE CodeRun load_codes(const u8* row, i64 col, i64 cols) {
  const u8* first = row + (kPacked ? col / 2 : col);
  CodeRun codes{};
  if (col + kRun <= cols && is_aligned(first, kPacked ? 8 : 16)) {
    if constexpr (!kPacked) {
      return *reinterpret_cast<const Chunk*>(first);
    }
    return spread_nibbles(*reinterpret_cast<const u64*>(first));
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    codes.words[i / 4] |= col + i < cols ? load_code<kPacked>(row, col + i) << (i % 4 * 8) : 0;
  }
  return codes;
}

template <bool kPacked>
NYBBLE_DEVICE void store_codes(u8* row, i64 col, i64 cols, const CodeRun& codes) {
  u8* first = row + (kPacked ? col / 2 : col);
  if (col + kRun <= cols && is_aligned(first, kPacked ? 8 : 16)) {
    if constexpr (kPacked) {
      u64 nibbles = 0;
      NYBBLE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const u32 pairs = (codes.words[i] | codes.words[i] >> 4) & 0x00FF00FFU;
        nibbles |= u64{(pairs | pairs >> 8) & 0xFFFFU} << (16 * i);
      }
      *reinterpret_cast<u64*>(first) = nibbles;
    } else {
      *reinterpret_cast<Chunk*>(first) = codes;
    }
    return;
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; i += kPacked ? 2 : 1) {
    if (col + i < cols) {
      first[kPacked ? i / 2 : i] = kPacked ? code_at(codes, i) | code_at(codes, i + 1) << 4 : code_at(codes, i);
    }
  }
}

/// The code or the float32 bits of the scale of element `depth` of `line`.
template <Encoding kEncoding>
NYBBLE_DEVICE u32 load_stored_scale(const QuantizedView& q, i64 line, i64 depth) {
  constexpr Encoding e = kEncoding;
  const i64 at = scale_offset(e.swizzled, q, line >> e.scale_line_shift(), depth >> e.along_shift);
  return e.scale_format == kAbsent ? static_cast<const u32*>(q.scales)[at] : static_cast<const u8*>(q.scales)[at];
}

template <Encoding kEncoding>
NYBBLE_DEVICE float load_scale(const QuantizedView& q, i64 line, i64 depth) {
  const u32 stored = load_stored_scale<kEncoding>(q, line, depth);
  if constexpr (kEncoding.scale_format == kAbsent) {
    return numerics::from_bits(stored);
  } else {
    return numerics::decode(static_cast<Format>(kEncoding.scale_format), stored);
  }
}

/// `line` and `block` count scales, not elements.
template <Encoding kEncoding>
NYBBLE_DEVICE void store_scale(const QuantizedView& q, i64 line, i64 block, u32 stored) {
  const i64 at = scale_offset(kEncoding.swizzled, q, line, block);
  if constexpr (kEncoding.scale_format == kAbsent) {
    static_cast<u32*>(q.scales)[at] = stored;
  } else {
    static_cast<u8*>(q.scales)[at] = static_cast<u8>(stored);
  }
}

template <Encoding kEncoding>
NYBBLE_DEVICE float with_global(const QuantizedView& q, i64 line, float scale) {
  constexpr Encoding e = kEncoding;
  if constexpr (e.global_form == kAbsent) {
    return scale;
  } else {
    const float global = q.globals[e.global_per_line != 0 ? (q.first_line + line) / q.lines_per_global : 0];
    return numerics::apply_global(scale, global, static_cast<GlobalForm>(e.global_form), q.scale_max * e.element().max);
  }
}

}  // namespace nybble::cuda
