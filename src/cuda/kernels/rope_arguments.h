#pragma once

#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

/// [outer, inner, groups, heads, channels], with contiguous channels.
struct HeadsView {
  void* data;
  i64 outer_stride;
  i64 inner_stride;
  i64 group_stride;
  i64 head_stride;
};

/// Where a token's heads start, in elements.
struct RopeToken {
  i64 x;
  i64 out;
  i64 position;
};

struct RopeConfig {
  static constexpr const char* kKernel = "rope";
  static constexpr const char* kType = "RopeConfig";
  static constexpr int kMostTokens = 16;

  int dtype;
  int channels;
  int rotated;
  int interleaved;

  /// A thread takes a run of interleaved pairs, or a run from each half, or a run of the channels that are copied.
  [[nodiscard]] NYBBLE_INLINE int turned_runs() const {
    return ((interleaved != 0 ? rotated : rotated / 2) + kRun - 1) / kRun;
  }
  [[nodiscard]] NYBBLE_INLINE int runs() const { return turned_runs() + (channels - rotated + kRun - 1) / kRun; }
  [[nodiscard]] NYBBLE_INLINE int most_tokens() const { return rotated <= 256 ? kMostTokens : 1; }
  /// The tokens, and then two factors for each of their turned channels.
  [[nodiscard]] NYBBLE_INLINE int shared_bytes() const {
    return kMostTokens * static_cast<int>(sizeof(RopeToken)) + most_tokens() * rotated * 8;
  }

  struct Arguments {
    HeadsView x;
    HeadsView out;
    PlainView angles;
    const int* positions;  ///< or null
    i64 tokens;
    i64 inner;
    int groups;
    int heads;  ///< in each group
    int block_tokens;
    bool sequence_first;
    bool backward;
  };
};

}  // namespace nybble::cuda
