// A bfloat16 product whose partial sums take float32 block scales, for chips on which cuBLASLt has no such mode.
// A block makes 128x128 outputs, and each group of 32 lanes 64x32 of them.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

template <ScaledGemmConfig kConfig>
class ScaledGemm {
  static constexpr int kStep = ScaledGemmConfig::kStep;
  static constexpr int kWordsPerRow = (kStep + 8) / 2;  // the padding puts eight rows on different banks
  static constexpr int kChunksPerRow = kStep / 8;
  static constexpr int kChunksPerThread = kTile * kChunksPerRow / kThreads;
  static constexpr int kRowFragments = 4;
  static constexpr int kColFragments = 4;
  static constexpr i64 kPeriod = i64{1} << kConfig.period_shift;
  using Stage = u32[2][kTile][kWordsPerRow];
  using Sums = float[kRowFragments][kColFragments][4];

 public:
  explicit NYBBLE_DEVICE ScaledGemm(const ScaledGemmConfig::Arguments& arguments)
      : in_(arguments), stages_(reinterpret_cast<Stage*>(shared_memory())) {
    const i64 across = (arguments.out.cols + kTile - 1) / kTile;
    top_ = block_index() / across * kTile;
    left_ = block_index() % across * kTile;
    const int group = thread_index() / 32;
    row_ = group % 2 * 64 + thread_index() % 32 / 4;
    col_ = group / 2 * 32;
  }

  NYBBLE_DEVICE void run() {
    const i64 depth = in_.a_values.cols;
    Sums totals = {};
    Sums partial = {};
    fetch(0);
    for (i64 start = 0; start < depth; start += kStep) {
      // The other stage may still be read, but this one was free once everybody passed the last barrier.
      Stage& stage = stages_[start / kStep % 2];
      stash(stage);
      barrier();
      if (start + kStep < depth) {
        fetch(start + kStep);
      }
      NYBBLE_UNROLL
      for (int k = 0; k < kStep; k += 16) {
        multiply(stage, k / 2, partial);
        if ((start + k + 16) % kPeriod == 0 || start + k + 16 == depth) {
          add_scaled((start + k) / kPeriod * kPeriod, partial, totals);
        }
      }
    }
    for_each_sum([&](int r, int c, int i, i64 row, i64 col) {
      if (row < in_.out.rows && col < in_.out.cols) {
        store_value<kFloat32>(in_.out, row, col, totals[r][c][i]);
      }
    });
  }

 private:
  NYBBLE_DEVICE void fetch(i64 start) {
    NYBBLE_UNROLL
    for (int i = 0; i < kChunksPerThread; ++i) {
      const int at = thread_index() + i * kThreads;
      const i64 col = start + at % kChunksPerRow * 8;
      ahead_[0][i] = load_chunk<kBFloat16>(in_.a_values, top_ + at / kChunksPerRow, col);
      ahead_[1][i] = load_chunk<kBFloat16>(in_.w_values, left_ + at / kChunksPerRow, col);
    }
  }

  NYBBLE_DEVICE void stash(Stage& stage) const {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kChunksPerThread; ++i) {
      const int at = thread_index() + i / 2 * kThreads;
      reinterpret_cast<Chunk*>(stage[i % 2][at / kChunksPerRow])[at % kChunksPerRow] = ahead_[i % 2][i / 2];
    }
  }

  NYBBLE_DEVICE void multiply(const Stage& stage, int first_word, Sums& sums) const {
    const int word = first_word + thread_index() % 4;
    u32 w[kColFragments][2];
    NYBBLE_UNROLL
    for (int c = 0; c < kColFragments; ++c) {
      const u32* line = stage[1][col_ + 8 * c + row_ % 8];
      w[c][0] = line[word];
      w[c][1] = line[word + 4];
    }
    NYBBLE_UNROLL
    for (int r = 0; r < kRowFragments; ++r) {
      const u32* upper = stage[0][row_ + 16 * r];
      const u32* lower = stage[0][row_ + 16 * r + 8];
      const u32 a[4] = {upper[word], lower[word], upper[word + 4], lower[word + 4]};
      NYBBLE_UNROLL
      for (int c = 0; c < kColFragments; ++c) {
        multiply_fragments(a, w[c], sums[r][c]);
      }
    }
  }

  template <class Body>
  NYBBLE_DEVICE void for_each_sum(Body body) const {
    NYBBLE_UNROLL
    for (int r = 0; r < kRowFragments; ++r) {
      NYBBLE_UNROLL
      for (int j = 0; j < 4 * kColFragments; ++j) {
        body(r, j / 4, j % 4, top_ + row_ + 16 * r + j % 4 / 2 * 8,
             left_ + col_ + 8 * (j / 4) + 2 * (thread_index() % 4) + j % 2);
      }
    }
  }

  template <int kIsScaled, Encoding kEncoding>
  static NYBBLE_DEVICE float scale_of(const QuantizedView& q, i64 line, i64 depth) {
    if constexpr (kIsScaled == 0) {
      return 1;
    } else {
      return load_scale<kEncoding>(q, numerics::smaller(line, q.lines - 1), numerics::smaller(depth, q.depth - 1));
    }
  }

  NYBBLE_DEVICE void add_scaled(i64 depth, Sums& partial, Sums& totals) const {
    for_each_sum([&](int r, int c, int i, i64 row, i64 col) {
      const float scale = scale_of<kConfig.a_is_scaled, kConfig.a>(in_.a, row, depth) *
                          scale_of<kConfig.w_is_scaled, kConfig.w>(in_.w, col, depth);
      totals[r][c][i] += partial[r][c][i] * scale;
      partial[r][c][i] = 0;
    });
  }

  const ScaledGemmConfig::Arguments& in_;
  Stage* stages_;
  i64 top_;
  i64 left_;
  int row_;
  int col_;
  Chunk ahead_[2][kChunksPerThread];
};

template <ScaledGemmConfig kConfig>
NYBBLE_DEVICE void scaled_gemm(const ScaledGemmConfig::Arguments& arguments) {
  ScaledGemm<kConfig>(arguments).run();
}

}  // namespace nybble::cuda
