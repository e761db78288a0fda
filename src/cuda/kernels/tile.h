// A 128x128 tile of the quantizer's input in shared memory, from which a thread reads runs in either direction.
#pragma once

#include "cuda/kernels/memory.h"
#include "nybble/numerics/hadamard.h"

namespace nybble::cuda {

inline constexpr int kRunsPerLine = kTile / kRun;

/// Calls `body(line, run)` for this thread's share. Neighbouring lanes take the runs of one line.
template <class Body>
NYBBLE_DEVICE void for_each_run(Body body) {
  for (int line = thread_index() / kRunsPerLine; line < kTile; line += kThreads / kRunsPerLine) {
    body(line, thread_index() % kRunsPerLine);
  }
}

/// Rows of chunks. Each band of 16 rows orders its chunks in its own way, so that the eight runs of a column fall on
/// different banks.
template <int kElementBytes>
struct Swizzled {
  static constexpr int kPerChunk = 16 / kElementBytes;
  static constexpr int kChunksPerRow = kTile / kPerChunk;
  u8* bytes;

  [[nodiscard]] NYBBLE_DEVICE Chunk& chunk(int row, int index) const {
    return reinterpret_cast<Chunk*>(bytes)[row * kChunksPerRow + (index ^ (row / kRun))];
  }
  [[nodiscard]] NYBBLE_DEVICE u8* element(int row, int col) const {
    return reinterpret_cast<u8*>(&chunk(row, col / kPerChunk)) + col % kPerChunk * kElementBytes;
  }
};

template <int kDType>
struct Tile {
  using Storage = Swizzled<element_bytes(kDType)>;
  Storage storage;
  i64 row;
  i64 col;

  /// This block's tile of a matrix of `cols` columns, yet to be filled.
  NYBBLE_DEVICE explicit Tile(i64 cols) : storage{shared_memory() + QuantizeConfig::kSmallBytes} {
    const auto across = static_cast<u32>((cols + kTile - 1) / kTile);
    row = i64{static_cast<u32>(block_index()) / across} * kTile;
    col = i64{static_cast<u32>(block_index()) % across} * kTile;
  }

  /// Fills it from `x`, with zeros outside the matrix.
  NYBBLE_DEVICE void load(const PlainView& x) const {
    constexpr int kPerRow = Storage::kChunksPerRow;
    constexpr int kBatch = 8;  // loads in flight
    const bool interior = row + kTile <= x.rows && col + kTile <= x.cols && x.col_stride == 1 && is_aligned(x.data) &&
                          x.row_stride % Storage::kPerChunk == 0;
    const int r = thread_index() / kPerRow;
    const int c = thread_index() % kPerRow;
    for (int first = r; interior && first < kTile; first += kBatch * (kThreads / kPerRow)) {
      Chunk chunks[kBatch];
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        chunks[i] =
            reinterpret_cast<const Chunk*>(address_of<kDType>(x, row + first + i * (kThreads / kPerRow), col))[c];
      }
      NYBBLE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        storage.chunk(first + i * (kThreads / kPerRow), c) = chunks[i];
      }
    }
    for (int i = thread_index(); !interior && i < kTile * kPerRow; i += kThreads) {
      // Neighbouring lanes read neighbouring memory in a column-major matrix too.
      const int at_row = x.row_stride == 1 ? i % kTile : i / kPerRow;
      const int at_chunk = x.row_stride == 1 ? i / kTile : i % kPerRow;
      storage.chunk(at_row, at_chunk) = load_chunk<kDType>(x, row + at_row, col + at_chunk * Storage::kPerChunk);
    }
    barrier();
  }

  /// Reads a run as the quantizer sees it, and returns the bits of its amax.
  template <bool kByColumns, bool kHadamard>
  NYBBLE_DEVICE u32 read(int line, int run, Run& values) const {
    if constexpr (kByColumns) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        values[i] =
            widen<kDType>(load_bits<kDType>(storage.element(run * kRun, line) + i * Storage::kChunksPerRow * 16));
      }
    } else {
      widen_run<kDType>([&](int c) { return storage.chunk(line, run * (kRun / Storage::kPerChunk) + c); }, values);
    }
    if constexpr (kHadamard) {
      numerics::hadamard(values);
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; i += 2) {
        const u32 pair = round_pair<kBFloat16>(values[i], values[i + 1]);
        values[i] = widen<kBFloat16>(pair);
        values[i + 1] = widen<kBFloat16>(pair >> 16);
      }
    }
    u32 amax = 0;
    NYBBLE_UNROLL
    for (const float value : values) {
      amax = numerics::larger(amax, numerics::magnitude_bits(value));
    }
    return amax > numerics::kInfBits ? numerics::kNanBits : amax;
  }
};

}  // namespace nybble::cuda
