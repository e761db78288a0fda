// Rotary embeddings. A block works out the sines and cosines of a few tokens in shared memory, for all their heads.
#pragma once

#include "cuda/kernels/memory.h"
#include "cuda/kernels/rope_arguments.h"
#include "nybble/numerics/trigonometry.h"

namespace nybble::cuda {

NYBBLE_DEVICE RopeToken locate_token(const RopeConfig::Arguments& arguments, i64 token) {
  const i64 outer = token / arguments.inner;
  const i64 inner = token - outer * arguments.inner;
  const i64 index = arguments.sequence_first ? outer : inner;
  return {outer * arguments.x.outer_stride + inner * arguments.x.inner_stride,
          outer * arguments.out.outer_stride + inner * arguments.out.inner_stride,
          arguments.positions != nullptr ? arguments.positions[token] : index};
}

/// A channel becomes `factors[channel]` times itself plus `factors[rotated + channel]` times its partner.
template <RopeConfig kConfig>
NYBBLE_DEVICE void fill_factors(const RopeConfig::Arguments& arguments, i64 position, int channel, float* factors) {
  constexpr int kHalf = kConfig.rotated / 2;
  const bool is_first = kConfig.interleaved != 0 ? channel % 2 == 0 : channel < kHalf;
  const int distance = kConfig.interleaved != 0 ? 1 : kHalf;
  const int partner = is_first ? channel + distance : channel - distance;
  const bool in_range = position >= 0 && position < arguments.angles.rows;
  const numerics::SineCosine turn = numerics::sine_cosine(
      in_range ? load_value<kFloat32>(arguments.angles, position, channel) : numerics::from_bits(numerics::kNanBits));
  factors[channel] = turn.cosine;
  factors[kConfig.rotated + (arguments.backward ? partner : channel)] = is_first ? -turn.sine : turn.sine;
}

/// Stores the run at `col` of one row. `partner(i)` is the value that channel `col + i` pairs with.
template <RopeConfig kConfig, class Partner>
NYBBLE_DEVICE void store_turned(const PlainView& out, int row, int col, const Run& values, Partner partner,
                                float* factors, bool is_turned) {
  Run own;
  Run other;
  Run turned;
  load_run<kFloat32>({factors, out.rows, out.cols, out.row_stride, 1}, row, col, own);
  load_run<kFloat32>({factors + kConfig.rotated, out.rows, out.cols, out.row_stride, 1}, row, col, other);
  NYBBLE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    turned[i] = is_turned ? values[i] * own[i] + partner(i) * other[i] : values[i];
  }
  store_run<kConfig.dtype>(out, row, col, turned);
}

template <RopeConfig kConfig>
NYBBLE_DEVICE void turn_run(u8* x, u8* out, int run, float* factors, bool is_turned) {
  constexpr int kRotated = kConfig.rotated;
  Run first;
  if (run >= kConfig.turned_runs()) {
    const int col = kRotated + (run - kConfig.turned_runs()) * kRun;
    load_run<kConfig.dtype>({x, 1, kConfig.channels, 0, 1}, 0, col, first);
    store_run<kConfig.dtype>({out, 1, kConfig.channels, 0, 1}, 0, col, first);
  } else if constexpr (kConfig.interleaved != 0) {
    load_run<kConfig.dtype>({x, 1, kRotated, 0, 1}, 0, run * kRun, first);
    store_turned<kConfig>(
        {out, 1, kRotated, 0, 1}, 0, run * kRun, first, [&](int i) { return first[i ^ 1]; }, factors, is_turned);
  } else {
    const PlainView x_halves{x, 2, kRotated / 2, kRotated / 2, 1};
    const PlainView out_halves{out, 2, kRotated / 2, kRotated / 2, 1};
    Run second;
    load_run<kConfig.dtype>(x_halves, 0, run * kRun, first);
    load_run<kConfig.dtype>(x_halves, 1, run * kRun, second);
    store_turned<kConfig>(out_halves, 0, run * kRun, first, [&](int i) { return second[i]; }, factors, is_turned);
    store_turned<kConfig>(out_halves, 1, run * kRun, second, [&](int i) { return first[i]; }, factors, is_turned);
  }
}

template <RopeConfig kConfig>
NYBBLE_DEVICE void rope(const RopeConfig::Arguments& arguments) {
  constexpr int kRotated = kConfig.rotated;
  auto* tokens = reinterpret_cast<RopeToken*>(shared_memory());
  auto* factors = reinterpret_cast<float*>(tokens + RopeConfig::kMostTokens);
  const i64 first = block_index() * arguments.block_tokens;
  const int count = static_cast<int>(numerics::smaller<i64>(arguments.block_tokens, arguments.tokens - first));
  if (thread_index() < count) {
    tokens[thread_index()] = locate_token(arguments, first + thread_index());
  }
  barrier();
  if constexpr (kRotated != 0) {
    for (int i = thread_index(); i < count * kRotated; i += kThreads) {
      const int token = i / kRotated;
      fill_factors<kConfig>(arguments, tokens[token].position, i % kRotated, factors + token * 2 * kRotated);
    }
  }
  barrier();

  const int token_heads = arguments.groups * arguments.heads;
  for (int i = thread_index(); i < count * token_heads * kConfig.runs(); i += kThreads) {
    const int token = i / kConfig.runs() / token_heads;
    const int group = i / kConfig.runs() % token_heads / arguments.heads;
    const int head = i / kConfig.runs() % token_heads % arguments.heads;
    const auto head_of = [&](const HeadsView& view, i64 start) {
      return static_cast<u8*>(view.data) +
             (start + group * view.group_stride + head * view.head_stride) * element_bytes(kConfig.dtype);
    };
    turn_run<kConfig>(head_of(arguments.x, tokens[token].x), head_of(arguments.out, tokens[token].out),
                      i % kConfig.runs(), factors + token * 2 * kRotated, tokens[token].position >= 0);
  }
}

}  // namespace nybble::cuda
