// The Config and Arguments of the two kernels for a few tokens; see arguments.h.
#pragma once

#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

/// What differs between the products of one launch.
struct FewTokensEntry {
  void* tokens;
  void* out;
  void* bias;
  u8* codes;
  void* scales;
  float* globals;
  int first_line;
  int rows;
};

/// The most that fit the 4 KiB of arguments that every chip takes.
inline constexpr int kMostExperts = 64;

/// Tokens times packed weights, which are read once and decoded in registers. A block takes `tiles` times 16 lines.
template <int kCapacity>
struct FewTokensConfig {
  static constexpr const char* kKernel = "few_tokens";
  static constexpr const char* kType = kCapacity == 1 ? "FewTokensConfig<1>" : "FewTokensConfig<kMostExperts>";
  static constexpr int kTileLines = 16;
  static constexpr int kGroupTokens = 8;
  static constexpr int kSlices = kThreads / 32;  ///< groups of 32 lanes

  Encoding w;
  int token_dtype;
  int out_dtype;
  int bias_dtype;  ///< or kAbsent
  int on_tensor_cores;
  int tokens;  ///< the most: a power of two, and on tensor cores whole groups
  int tiles;
  int capacity = kCapacity;

  struct Arguments {
    QuantizedView w;   ///< the first product's, as are the next three
    PlainView tokens;  ///< on tensor cores, with aligned rows
    PlainView out;
    PlainView bias;
    FewTokensEntry entries[kCapacity];
  };

  /// Elements in the 16 bytes that a lane loads at a time. The depth is a multiple of this.
  [[nodiscard]] NYBBLE_INLINE int chunk_elements() const { return w.is_packed() ? 32 : 16; }
  [[nodiscard]] NYBBLE_INLINE int shared_bytes() const {
    return on_tensor_cores != 0 ? kSlices * tiles * kTileLines * tokens * 4 : 0;
  }
};

}  // namespace nybble::cuda
