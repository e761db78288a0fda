// The quantizer: one block a tile, which it reads once for both outputs. A measuring pass comes first if an amax
// spans tiles.
#pragma once

#include "cuda/kernels/tile.h"
#include "nybble/numerics/random.h"

namespace nybble::cuda {

/// One output of one tile.
template <QuantizeConfig kConfig, int kIndex>
class TileQuantizer {
  static constexpr OutputConfig kOutput = kConfig.outputs[kIndex];
  static constexpr Encoding kEncoding = kOutput.encoding;
  static constexpr bool kByColumns = kOutput.by_columns != 0;
  static constexpr bool kDelayed = kConfig.delayed != 0;
  static constexpr bool kCalibrated = kConfig.calibrated != 0;
  static constexpr bool kWide = kOutput.has_wide_blocks();
  static constexpr bool kSquares = kOutput.has_squares();
  static constexpr bool kGlobal = kOutput.has_global();
  static constexpr bool kGlobalPerLine = kEncoding.global_per_line != 0;
  static constexpr bool kStochastic = kOutput.stochastic != 0;
  static constexpr bool kPacked = kEncoding.is_packed();
  static constexpr int kFourOverSix = kOutput.four_over_six;
  static constexpr int kAcross = kEncoding.across_shift;
  static constexpr int kAlong = kEncoding.along_shift;
  static constexpr int kScaleLineShift = kEncoding.scale_line_shift();
  static constexpr auto kFormat = static_cast<Format>(kEncoding.format);
  static constexpr auto kScaleFormat = static_cast<Format>(numerics::larger(kEncoding.scale_format, 0));
  static constexpr auto kRule = static_cast<ScaleRule>(kOutput.rule);
  static constexpr auto kGlobalForm = static_cast<GlobalForm>(numerics::larger(kEncoding.global_form, 0));
  static constexpr int kDType = kConfig.dtype;

 public:
  NYBBLE_DEVICE TileQuantizer(const QuantizeConfig::Arguments& arguments, const Tile<kDType>& tile)
      : all_(arguments),
        out_(arguments.outputs[kIndex]),
        tile_(tile),
        first_line_(kByColumns ? tile.col : tile.row),
        first_depth_(kByColumns ? tile.row : tile.col),
        small_(reinterpret_cast<u32*>(shared_memory())),
        bytes_{tile.storage.bytes + kTile * kTile * element_bytes(kDType)} {
    // Read once: the compiler cannot know that the stores of codes leave these alone.
    if constexpr (kConfig.measuring == 0 && kGlobal) {
      tensor_global_ =
          numerics::stored_global(two_levels(), numerics::from_bits(amax_at(out_.global_amax)), kGlobalForm);
    }
    if constexpr (kDelayed) {
      tile_scale_ = {*all_.delayed_multiplier, numerics::to_bits(1 / *all_.delayed_multiplier)};
    } else if constexpr (kConfig.measuring == 0 && kWide && kAcross != 0) {
      tile_scale_ = apply_rule(amax_at(wide_amax(0)), 0);
    }
  }

  NYBBLE_DEVICE void measure() const {
    constexpr bool kBlocksPerLine = kWide && kAcross == 0;
    u32 of_tile = 0;
    for_each_run([&](int line, int run) {
      Run values;
      u32 amax = read(line, run, values);
      of_tile = numerics::larger(of_tile, amax);
      if constexpr (kBlocksPerLine || kGlobalPerLine) {
        amax = lanes_max<kRunsPerLine>(amax);
        if (run == 0 && first_line_ + line < out_.q.lines) {
          if constexpr (kBlocksPerLine) {
            atomic_max(wide_amax(line), amax);
          }
          if constexpr (kGlobalPerLine) {
            atomic_max(out_.global_amax + first_line_ + line, amax);
          }
        }
      }
    });
    if constexpr ((kWide && !kBlocksPerLine) || (kGlobal && !kGlobalPerLine)) {
      of_tile = block_max(of_tile, small_);
      if (thread_index() == 0 && kWide && !kBlocksPerLine) {
        atomic_max(wide_amax(0), of_tile);
      }
      if (thread_index() == 0 && kGlobal && !kGlobalPerLine) {
        atomic_max(out_.global_amax, of_tile);
      }
    }
  }

  NYBBLE_DEVICE void cast() const {
    if constexpr (kSquares) {
      choose_square_scales();
    }
    if constexpr (kStochastic) {
      draw_random_bytes();
    }
    u32 of_tile = 0;
    for_each_run([&](int line, int run) {
      Run values;
      const u32 amax = read(line, run, values);
      of_tile = numerics::larger(of_tile, amax);
      const numerics::BlockScale scale = scale_of(line, run, values, amax);
      write_scales(line, run, scale.stored);
      write_codes(line, run, encode(line, run, values, amax, scale.multiplier));
    });
    if constexpr (kEncoding.line_major == 0) {
      barrier();
      for_each_run([&](int row, int run) {
        if (tile_.row + row < out_.q.stored_depth) {
          store_codes<kPacked>(out_.q.codes + (tile_.row + row) * out_.q.pitch, tile_.col + run * kRun,
                               out_.q.stored_lines, bytes_.chunk(row, run));
        }
      });
    }
    if constexpr (kDelayed && kIndex == 0) {
      of_tile = block_max(of_tile, small_);
      if (thread_index() == 0 && all_.delayed_amax != nullptr) {
        atomic_max(all_.delayed_amax, of_tile);
      }
    }
  }

 private:
  NYBBLE_DEVICE u32 read(int line, int run, Run& values) const {
    return tile_.template read<kByColumns, kOutput.hadamard != 0>(line, run, values);
  }

  /// Padding lines borrow the last real line's entries.
  [[nodiscard]] NYBBLE_DEVICE i64 real_line(int line) const {
    return numerics::smaller(first_line_ + line, out_.q.lines - 1);
  }

  [[nodiscard]] NYBBLE_DEVICE u32* wide_amax(int line) const {
    return out_.block_amax + (real_line(line) >> kAcross) * out_.blocks + (first_depth_ >> kAlong);
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::Nvfp4Rule two_levels() const {
    return {numerics::spec(kFormat), numerics::spec(kScaleFormat), out_.q.scale_max};
  }

  [[nodiscard]] NYBBLE_DEVICE u32 amax_at(const u32* word) const {
    if constexpr (kCalibrated) {
      const float range = kGlobal ? two_levels().range() : numerics::spec(kFormat).max;
      constexpr auto kForm = static_cast<GlobalForm>(numerics::larger(kConfig.calibrated - 1, 0));
      return numerics::to_bits(numerics::calibrated_amax(numerics::from_bits(*word), kForm, range));
    }
    return *word;
  }

  [[nodiscard]] NYBBLE_DEVICE float global_of(int line) const {
    if constexpr (kGlobalPerLine) {
      return numerics::stored_global(two_levels(), numerics::from_bits(amax_at(out_.global_amax + real_line(line))),
                                     kGlobalForm);
    }
    return tensor_global_;
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::BlockScale apply_rule(u32 amax_bits, int line) const {
    const float amax = numerics::from_bits(amax_bits);
    if constexpr (kRule == ScaleRule::kExact || kRule == ScaleRule::kPow2) {
      return numerics::Float32Rule{numerics::spec(kFormat).max, out_.amax_floor, out_.largest_multiplier,
                                   kRule == ScaleRule::kPow2}(amax);
    } else if constexpr (kRule == ScaleRule::kNvfp4) {
      return two_levels()(amax, global_of(line));
    } else if constexpr (kRule == ScaleRule::kNvfp4Torchao) {
      return two_levels().torchao(amax, global_of(line));
    } else {
      return numerics::MxRule<kRule>{numerics::spec(kFormat)}(amax);
    }
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::BlockScale candidate(u32 amax, int line, bool second) const {
    return two_levels().candidate(numerics::from_bits(amax), global_of(line), second ? 1.5F : 1.0F);
  }

  [[nodiscard]] NYBBLE_DEVICE float total_error(const Run& values, u32 amax, int line, bool second) const {
    const numerics::BlockScale scale = candidate(amax, line, second);
    const float global = global_of(line);
    float total = 0;
    NYBBLE_UNROLL
    for (const float value : values) {
      const float error = two_levels().error(value, scale, global);
      total += kFourOverSix == 2 ? error * error : error;
    }
    return total;
  }

  /// Squares are numbered as they lie in the source, whichever way the lines run.
  template <bool kColumns>
  static NYBBLE_DEVICE int square_of(int line, int run) {
    const int across = line >> (kSquares ? kAcross : 0);
    const int along = (run * kRun) >> (kSquares ? kAlong : 0);
    return kColumns ? along * kRunsPerLine + across : across * kRunsPerLine + along;
  }

  /// Leaves each square's amax in `small_`, and after those which candidate of 4-over-6 it takes.
  NYBBLE_DEVICE void choose_square_scales() const {
    constexpr int kCount = kRunsPerLine * kRunsPerLine;
    if (thread_index() < kCount) {
      small_[thread_index()] = 0;
    }
    barrier();
    for_each_run([&](int line, int run) {
      Run values;
      atomic_max(small_ + square_of<kByColumns>(line, run), read(line, run, values));
    });
    barrier();
    if constexpr (kFourOverSix != 0) {
      // Always by rows, so that both directions hold the same values.
      auto* errors = reinterpret_cast<float (*)[kTile][kRunsPerLine]>(bytes_.bytes);
      for_each_run([&](int row, int run) {
        Run values;
        tile_.template read<false, false>(row, run, values);
        errors[0][row][run] = total_error(values, small_[square_of<false>(row, run)], 0, false);
        errors[1][row][run] = total_error(values, small_[square_of<false>(row, run)], 0, true);
      });
      barrier();
      if (thread_index() < kCount) {
        const int top = thread_index() / kRunsPerLine * kRun;
        const int run = thread_index() % kRunsPerLine;
        for (int span = kRun / 2; span >= 1; span /= 2) {
          for (int row = top; row < top + span; ++row) {
            errors[0][row][run] += errors[0][row + span][run];
            errors[1][row][run] += errors[1][row + span][run];
          }
        }
        small_[kCount + thread_index()] = errors[1][top][run] < errors[0][top][run] ? 1 : 0;
      }
      barrier();
    }
  }

  [[nodiscard]] NYBBLE_DEVICE numerics::BlockScale scale_of(int line, int run, const Run& values, u32 amax) const {
    if constexpr (kWide && kAcross != 0) {
      return tile_scale_;
    } else if constexpr (kWide) {
      return apply_rule(amax_at(wide_amax(line)), line);
    } else if constexpr (kSquares) {
      const u32* square = small_ + square_of<kByColumns>(line, run);
      return kFourOverSix != 0 ? candidate(*square, line, square[kRunsPerLine * kRunsPerLine] != 0)
                               : apply_rule(*square, line);
    } else if constexpr (kFourOverSix != 0) {
      return candidate(amax, line, total_error(values, amax, line, true) < total_error(values, amax, line, false));
    } else {
      return apply_rule(lanes_max<(1 << (kWide ? 0 : kAlong)) / kRun>(amax), line);
    }
  }

  NYBBLE_DEVICE void draw_random_bytes() const {
    const u64 seed = all_.seed + (all_.seed_offset != nullptr ? *all_.seed_offset : 0);
    for_each_run([&](int row, int run) {
      const numerics::Random128 bits = numerics::rounding_bits(
          seed, kByColumns ? 1 : 0, out_.first_row + tile_.row + row, static_cast<u32>(tile_.col / kRun + run));
      bytes_.chunk(row, run) = {{bits.x, bits.y, bits.z, bits.w}};
    });
    barrier();
  }

  [[nodiscard]] NYBBLE_DEVICE u8* byte_of(int line, int run, int i) const {
    return kByColumns ? bytes_.element(run * kRun, line) + i * kTile : bytes_.element(line, run * kRun) + i;
  }

  [[nodiscard]] NYBBLE_DEVICE CodeRun encode(int line, int run, Run& values, u32 amax, float multiplier) const {
    constexpr numerics::FormatSpec f = numerics::spec(kFormat);
    u32 poisoned = 0;
    if (amax >= numerics::kInfBits) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        poisoned |= numerics::is_finite(values[i]) ? 0 : 1U << i;
      }
    }
    CodeRun codes{};
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      const float low = values[i] * multiplier;
      const float high = values[i + 1] * multiplier;
      if constexpr (kStochastic) {
        codes.words[i / 4] |= (numerics::saturate_stochastically(f, low, *byte_of(line, run, i)) |
                               numerics::saturate_stochastically(f, high, *byte_of(line, run, i + 1)) << 8)
                              << (i % 4 * 8);
      } else {
        codes.words[i / 4] |= saturate_pair<kFormat>(low, high) << (i % 4 * 8);
      }
    }
    if (poisoned != 0) {  // chips disagree on what a NaN converts to
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const u32 code = kDelayed || (kCalibrated && kWide) ? f.nan_code() : numerics::saturate(f, values[i]);
        const u32 mask = ((poisoned >> i) & 1) * (0xFFU << (i % 4 * 8));
        codes.words[i / 4] = (codes.words[i / 4] & ~mask) | ((code * 0x01010101U) & mask);
      }
    }
    return codes;
  }

  NYBBLE_DEVICE void write_codes(int line, int run, const CodeRun& codes) const {
    if constexpr (kEncoding.line_major == 0) {
      NYBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        *byte_of(line, run, i) = static_cast<u8>(code_at(codes, i));
      }
    } else if (first_line_ + line < out_.q.stored_lines) {
      store_codes<kPacked>(out_.q.codes + (first_line_ + line) * out_.q.pitch, first_depth_ + run * kRun,
                           out_.q.stored_depth, codes);
    }
  }

  NYBBLE_DEVICE void write_scales(int line_in_tile, int run, u32 stored) const {
    const QuantizedView& q = out_.q;
    const i64 line = first_line_ + line_in_tile;
    const i64 depth = first_depth_ + run * kRun;
    const i64 scale_line = line >> kScaleLineShift;
    const i64 block = depth >> kAlong;
    if (scale_line << kScaleLineShift == line && block << kAlong == depth && scale_line < q.scale_lines &&
        block < q.scale_blocks) {
      store_scale<kEncoding>(q, scale_line, block, line < q.lines && depth < q.depth ? stored : 0);
    }
    if (kGlobal && depth == 0 && (kGlobalPerLine ? line < q.lines : line == 0)) {
      q.globals[kGlobalPerLine ? q.first_line + line : 0] = global_of(line_in_tile);
    }
  }

  const QuantizeConfig::Arguments& all_;
  const OutputArguments& out_;
  const Tile<kDType>& tile_;
  i64 first_line_;
  i64 first_depth_;
  float tensor_global_ = 1;
  numerics::BlockScale tile_scale_{};  // if one serves the whole tile
  u32* small_;
  Swizzled<1> bytes_;  // random bytes, codes on their way to being transposed, or errors
};

template <QuantizeConfig kConfig, int kIndex = 0>
NYBBLE_DEVICE void quantize_outputs(const QuantizeConfig::Arguments& arguments, const Tile<kConfig.dtype>& tile) {
  const TileQuantizer<kConfig, kIndex> output(arguments, tile);
  if constexpr (kConfig.measuring != 0) {
    output.measure();
  } else {
    output.cast();
  }
  if constexpr (kIndex + 1 < kConfig.count) {
    barrier();
    quantize_outputs<kConfig, kIndex + 1>(arguments, tile);
  }
}

template <QuantizeConfig kConfig>
NYBBLE_DEVICE void quantize(const QuantizeConfig::Arguments& arguments) {
  const Tile<kConfig.dtype> tile(arguments.x.cols);
  tile.load(arguments.x);
  quantize_outputs<kConfig>(arguments, tile);
}

}  // namespace nybble::cuda
