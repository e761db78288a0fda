// Eight neighbouring values of a matrix with contiguous columns, as they lie in memory. Loading them is apart from
// widening them, so that a thread can have several loads in flight.
#pragma once

#include "cuda/kernels/fused_arguments.h"
#include "cuda/kernels/memory.h"

namespace nybble::cuda {

using Floats = float[kOctet];

/// With `kWhole`, the caller knows that all eight are inside the matrix and aligned. One of type kAbsent is empty.
template <int kDType>
struct Octet {
  static constexpr int kBytes = element_bytes(kDType);
  static constexpr int kChunks = kOctet * kBytes / 16;
  Chunk chunks[kChunks];

  /// Whether `kWhole` holds at column `col` of every row.
  static NYBBLE_DEVICE bool is_whole(const PlainView& x, i64 col) {
    return kDType == kAbsent || (col + kOctet <= x.cols && is_aligned(first_byte(x, 0, col)) &&
                                 (x.rows == 1 || x.row_stride * kBytes % 16 == 0));
  }

  /// Gives zeros past the end of the row.
  template <bool kWhole>
  static NYBBLE_DEVICE Octet load(const PlainView& x, i64 row, i64 col) {
    Octet octet{};
    NYBBLE_UNROLL
    for (int i = 0; i < (kWhole ? kChunks : kOctet) && kDType != kAbsent; ++i) {
      if constexpr (kWhole) {
        octet.chunks[i] = reinterpret_cast<const Chunk*>(first_byte(x, row, col))[i];
      } else if (col + i < x.cols) {
        octet.chunks[i * kBytes / 16].words[i * kBytes / 4 % 4] |=
            load_bits<kDType>(first_byte(x, row, col) + i * kBytes) << (i * kBytes % 4 * 8);
      }
    }
    return octet;
  }

  static NYBBLE_DEVICE Octet rounded(const Floats& values) {
    Octet octet;
    NYBBLE_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) {
      if constexpr (kDType == kFloat32) {
        octet.chunks[i / 4].words[i % 4] = numerics::to_bits(values[i]);
      } else {
        octet.chunks[0].words[i] = round_pair<kDType>(values[2 * i], values[2 * i + 1]);
      }
    }
    return octet;
  }

  NYBBLE_DEVICE float operator[](int i) const {
    return widen<kDType>(kChunks == 2 ? chunks[i / 4 % kChunks].words[i % 4] : chunks[0].words[i / 2] >> (i % 2 * 16));
  }

  /// Stores the part that is inside a row of `out`.
  template <bool kWhole>
  NYBBLE_DEVICE void store(const PlainView& out, i64 row, i64 col) const {
    NYBBLE_UNROLL
    for (int i = 0; i < (kWhole ? kChunks : kOctet); ++i) {
      if constexpr (kWhole) {
        reinterpret_cast<Chunk*>(first_byte(out, row, col))[i] = chunks[i];
      } else if (col + i < out.cols) {
        store_value<kDType>({first_byte(out, row, col), 1, kOctet, 0, 1}, 0, i, (*this)[i]);
      }
    }
  }

 private:
  static NYBBLE_DEVICE u8* first_byte(const PlainView& x, i64 row, i64 col) {
    return static_cast<u8*>(x.data) + (row * x.row_stride + col) * kBytes;
  }
};

/// Zeroes the values at and past column `cols`.
NYBBLE_DEVICE void clear_outside(Floats& values, i64 col, i64 cols) {
  NYBBLE_UNROLL
  for (int i = 0; i < kOctet; ++i) {
    values[i] = col + i < cols ? values[i] : 0;
  }
}

}  // namespace nybble::cuda
