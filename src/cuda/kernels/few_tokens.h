// A few tokens times packed weights. Memory bounds it, so codes go straight from 16-byte loads into registers.
#pragma once

#include "cuda/kernels/few_tokens_arguments.h"
#include "cuda/kernels/finish.h"

namespace nybble::cuda {

/// One block's share of a launch.
template <auto kConfig>
struct LinesOfBlock {
  static constexpr Encoding kW = kConfig.w;
  static constexpr int kLines = kConfig.tiles * kConfig.kTileLines;
  static constexpr int kChunkElements = kConfig.chunk_elements();

  NYBBLE_DEVICE explicit LinesOfBlock(const typename decltype(kConfig)::Arguments& arguments)
      : w(arguments.w), tokens(arguments.tokens), out(arguments.out), bias(arguments.bias) {
    const i64 blocks = (w.lines + kLines - 1) / kLines;
    const i64 index = kConfig.capacity == 1 ? 0 : block_index() / blocks;
    const FewTokensEntry& entry = arguments.entries[index];
    first = (block_index() - index * blocks) * kLines;
    w.codes = entry.codes;
    w.scales = entry.scales;
    w.globals = entry.globals;
    w.first_line = entry.first_line;
    tokens.data = entry.tokens;
    tokens.rows = entry.rows;
    out.data = entry.out;
    bias.data = entry.bias;
  }

  /// Lines past the end repeat the last, and are never stored.
  [[nodiscard]] NYBBLE_DEVICE i64 line(int offset) const { return numerics::smaller(first + offset, w.lines - 1); }

  /// Zeros past the depth.
  [[nodiscard]] NYBBLE_DEVICE Chunk load(i64 line, i64 depth) const {
    const u8* codes = w.codes + line * w.pitch + (kW.is_packed() ? depth / 2 : depth);
    return depth < w.depth ? *reinterpret_cast<const Chunk*>(codes) : Chunk{};
  }

  /// 1 without blocks, and 0 past the depth.
  [[nodiscard]] NYBBLE_DEVICE float block_scale(i64 line, i64 depth) const {
    if constexpr (kW.along_shift == kWhole) {
      return 1;
    } else if constexpr (kW.scale_format == static_cast<int>(Format::kE4M3)) {
      float scale;
      float unused;
      decode_pair<Format::kE4M3>(depth < w.depth ? load_stored_scale<kW>(w, line, depth) : 0, scale, unused);
      return scale;
    } else {
      return depth < w.depth ? load_scale<kW>(w, line, depth) : 0;
    }
  }

  NYBBLE_DEVICE void store(int token, int offset, float sum) const {
    if (const i64 col = first + offset; token < tokens.rows && col < w.lines) {
      sum *= line_factor<1, kW>(w, col);
      if constexpr (kConfig.bias_dtype != kAbsent) {
        sum += load_value<kConfig.bias_dtype>(bias, 0, col);
      }
      store_value<kConfig.out_dtype>(out, token, col, sum);
    }
  }

  QuantizedView w;
  PlainView tokens;
  PlainView out;
  PlainView bias;
  i64 first;
};

/// For tokens of any type: 32 lanes share two lines, multiply in float32, and add their sums by shuffles.
template <auto kConfig>
NYBBLE_DEVICE void multiply_by_lanes(const LinesOfBlock<kConfig>& block) {
  using Block = LinesOfBlock<kConfig>;
  constexpr int kLines = Block::kLines / kConfig.kSlices;
  constexpr int kStep = 32 * Block::kChunkElements;
  const int offset = thread_index() / 32 * kLines;
  float sums[kLines][kConfig.tokens] = {};
  Chunk next[kLines];
  i64 depth = thread_index() % 32 * Block::kChunkElements;
  NYBBLE_UNROLL
  for (int r = 0; r < kLines; ++r) {
    next[r] = block.load(block.line(offset + r), depth);
  }
  for (; depth < block.w.depth; depth += kStep) {
    Chunk chunks[kLines];
    NYBBLE_UNROLL
    for (int r = 0; r < kLines; ++r) {
      chunks[r] = next[r];
      next[r] = block.load(block.line(offset + r), depth + kStep);
    }
    NYBBLE_UNROLL
    for (int run = 0; run < Block::kChunkElements / kRun; ++run) {
      Run values[kLines];
      float scales[kLines];
      NYBBLE_UNROLL
      for (int r = 0; r < kLines; ++r) {
        const u32* words = chunks[r].words + 2 * run;
        const CodeRun codes = Block::kW.is_packed() ? spread_nibbles(words[0] | u64{words[1]} << 32) : chunks[r];
        NYBBLE_UNROLL
        for (int i = 0; i < kRun; i += 2) {
          decode_pair<static_cast<Format>(Block::kW.format)>(codes.words[i / 4] >> (i % 4 * 8), values[r][i],
                                                             values[r][i + 1]);
        }
        scales[r] = block.block_scale(block.line(offset + r), depth + run * kRun);
      }
      NYBBLE_UNROLL
      for (int token = 0; token < kConfig.tokens; ++token) {
        if (token < block.tokens.rows) {
          Run x;
          load_run<kConfig.token_dtype>(block.tokens, token, depth + run * kRun, x);
          NYBBLE_UNROLL
          for (int r = 0; r < kLines; ++r) {
            float partial = 0;
            NYBBLE_UNROLL
            for (int i = 0; i < kRun; ++i) {
              partial = numerics::mul_add(x[i], values[r][i], partial);
            }
            sums[r][token] = numerics::mul_add(partial, scales[r], sums[r][token]);
          }
        }
      }
    }
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kLines * kConfig.tokens; ++i) {
    float sum = sums[i % kLines][i / kLines];
    NYBBLE_UNROLL
    for (int span = 1; span < 32; span *= 2) {
      sum += numerics::from_bits(shuffle(numerics::to_bits(sum), (thread_index() % kWarp) ^ span));
    }
    if (thread_index() % 32 == i) {
      block.store(i / kLines, offset + i % kLines, sum);
    }
  }
}

/// For bfloat16 tokens, on tensor cores: lines are the 16 rows of a fragment, and tokens its 8 columns. Both take the
/// depth in the order in which a lane's chunk decodes most cheaply. Each 32 lanes sum a slice of the depth.
template <auto kConfig>
class FragmentProduct {
  using Block = LinesOfBlock<kConfig>;
  static constexpr Encoding kW = kConfig.w;
  static constexpr int kTiles = kConfig.tiles;
  static constexpr int kGroups = kConfig.tokens / kConfig.kGroupTokens;
  static constexpr int kStep = 4 * Block::kChunkElements;
  static constexpr int kEights = Block::kChunkElements / 8;
  /// Float32 scales are not exact in bfloat16. Their blocks are no shorter than a step.
  static constexpr bool kScalesSums = kW.along_shift != kWhole && kW.scale_format == kAbsent;
  using Chunks = Chunk[kTiles][2];
  using Sums = float[kTiles][kGroups][4];

 public:
  NYBBLE_DEVICE explicit FragmentProduct(const Block& block) : block_(block) {}

  NYBBLE_DEVICE void run() {
    const i64 steps = (block_.w.depth + kStep - 1) / kStep;
    const int slice = thread_index() / 32;
    const i64 end = steps * (slice + 1) / kConfig.kSlices * kStep;
    i64 depth = steps * slice / kConfig.kSlices * kStep;
    Sums totals = {};
    Chunks next;
    load(depth, next);
    for (; depth < end; depth += kStep) {
      Chunks chunks;
      NYBBLE_UNROLL
      for (int i = 0; i < 2 * kTiles; ++i) {
        chunks[i / 2][i % 2] = next[i / 2][i % 2];
      }
      load(depth + kStep < end ? depth + kStep : block_.w.depth, next);
      if constexpr (kScalesSums) {
        Sums sums = {};
        multiply(chunks, depth, sums);
        for_each_sum([&](int tile, int group, int i) {
          const float scale = block_.block_scale(line(tile, i / 2), depth);
          totals[tile][group][i] = numerics::mul_add(sums[tile][group][i], scale, totals[tile][group][i]);
        });
      } else {
        multiply(chunks, depth, totals);
      }
    }
    add_slices(totals);
  }

 private:
  static NYBBLE_DEVICE int lane_row() { return thread_index() % 32 / 4; }
  static NYBBLE_DEVICE int lane_depth() { return thread_index() % 4 * Block::kChunkElements; }
  [[nodiscard]] NYBBLE_DEVICE i64 line(int tile, int half) const {
    return block_.line(16 * tile + 8 * half + lane_row());
  }

  template <class Body>
  static NYBBLE_DEVICE void for_each_sum(Body body) {
    NYBBLE_UNROLL
    for (int i = 0; i < kTiles * kGroups * 4; ++i) {
      body(i / 4 / kGroups, i / 4 % kGroups, i % 4);
    }
  }

  NYBBLE_DEVICE void load(i64 depth, Chunks& chunks) const {
    NYBBLE_UNROLL
    for (int i = 0; i < 2 * kTiles; ++i) {
      chunks[i / 2][i % 2] = block_.load(line(i / 2, i % 2), depth + lane_depth());
    }
  }

  /// Pair `j` of the eight elements at `eight`, as bfloat16. For E2M1 those are elements j and j + 4.
  static NYBBLE_DEVICE u32 decode(const Chunk& chunk, int eight, int j, float scale) {
    if constexpr (kW.is_packed()) {
      // One product moves signs and magnitudes to where bfloat16 has them, and they are then 2^126 times too small.
      const u32 codes = (chunk.words[eight] >> (j / 2 * 8)) & (0x000F000FU << (j % 2 * 4));
      const u32 values = multiply_pairs(codes * (0x1040U >> (j % 2 * 4)) & 0x81C081C0U, 0x7E807E80U);
      return kW.scale_format == kAbsent ? values : multiply_pairs(values, (numerics::to_bits(scale) >> 16) * 0x10001U);
    } else {
      float low;
      float high;
      decode_pair<static_cast<Format>(kW.format)>(chunk.words[(2 * eight + j / 2) % 4] >> (j % 2 * 16), low, high);
      return kW.scale_format == kAbsent ? round_pair<kBFloat16>(low, high)
                                        : round_pair<kBFloat16>(low * scale, high * scale);
    }
  }

  static NYBBLE_DEVICE u32 token_pair(const Chunk& x, int j) {
    if constexpr (kW.is_packed()) {
      const u32 low = x.words[j / 2];
      const u32 high = x.words[j / 2 + 2];
      return j % 2 == 0 ? (low & 0xFFFFU) | high << 16 : low >> 16 | (high & 0xFFFF0000U);
    }
    return x.words[j];
  }

  NYBBLE_DEVICE void multiply(const Chunks& chunks, i64 step_depth, Sums& sums) const {
    const PlainView& tokens = block_.tokens;
    float scales[kTiles][2] = {};
    NYBBLE_UNROLL
    for (int eight = 0; eight < kEights; ++eight) {
      const i64 depth = step_depth + lane_depth() + 8 * eight;
      Chunk x[kGroups];
      NYBBLE_UNROLL
      for (int group = 0; group < kGroups; ++group) {
        const int token = 8 * group + lane_row();
        const auto* from = reinterpret_cast<const Chunk*>(address_of<kBFloat16>(tokens, token, depth));
        x[group] = token < tokens.rows && depth < tokens.cols ? *from : Chunk{};
      }
      NYBBLE_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        if (kW.scale_format != kAbsent && (eight == 0 || (eight == 2 && kW.along_shift == 4))) {
          scales[tile][0] = block_.block_scale(line(tile, 0), depth);
          scales[tile][1] = block_.block_scale(line(tile, 1), depth);
        }
        NYBBLE_UNROLL
        for (int j = 0; j < 4; j += 2) {
          u32 a[4];
          NYBBLE_UNROLL
          for (int i = 0; i < 4; ++i) {
            a[i] = decode(chunks[tile][i % 2], eight, j + i / 2, scales[tile][i % 2]);
          }
          NYBBLE_UNROLL
          for (int group = 0; group < kGroups; ++group) {
            multiply_fragments(a, {token_pair(x[group], j), token_pair(x[group], j + 1)}, sums[tile][group]);
          }
        }
      }
    }
  }

  /// In a fixed order, with no atomics.
  NYBBLE_DEVICE void add_slices(const Sums& totals) const {
    constexpr int kOutputs = Block::kLines * kConfig.tokens;
    auto* slices = reinterpret_cast<float*>(shared_memory());
    for_each_sum([&](int tile, int group, int i) {
      const int token = 8 * group + 2 * (thread_index() % 4) + i % 2;
      slices[thread_index() / 32 * kOutputs + token * Block::kLines + 16 * tile + 8 * (i / 2) + lane_row()] =
          totals[tile][group][i];
    });
    barrier();
    for (int output = thread_index(); output < kOutputs; output += kThreads) {
      float sum = 0;
      NYBBLE_UNROLL
      for (int slice = 0; slice < kConfig.kSlices; ++slice) {
        sum += slices[slice * kOutputs + output];
      }
      block_.store(output / Block::kLines, output % Block::kLines, sum);
    }
  }

  const Block& block_;
};

template <auto kConfig>
NYBBLE_DEVICE void few_tokens(const typename decltype(kConfig)::Arguments& arguments) {
  const LinesOfBlock<kConfig> block(arguments);
  if constexpr (kConfig.on_tensor_cores != 0) {
    FragmentProduct<kConfig>(block).run();
  } else {
    multiply_by_lanes(block);
  }
}

}  // namespace nybble::cuda
