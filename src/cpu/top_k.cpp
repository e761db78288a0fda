// Each token's best experts. A token has a lane, so a search takes no shuffle and no branch that depends on the scores.
#include <limits>

#include "core/permutation.h"
#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/top_k.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Below the key of every score.
constexpr std::int32_t kTaken = std::numeric_limits<std::int32_t>::min();

/// Integers in the order of the scores, with both zeros equal and every NaN on top.
HWY_INLINE I32s keys_of(F32s scores) {
  const I32s magnitudes = hn::BitCast(kI32, hn::Abs(scores));
  const I32s keys = hn::IfNegativeThenElse(hn::BitCast(kI32, scores), hn::Neg(magnitudes), magnitudes);
  return hn::IfThenElse(hn::RebindMask(kI32, hn::IsNaN(scores)), hn::Set(kI32, INT32_MAX), keys);
}

/// For a vector of tokens, whose scores for each expert lie `kChunk` after those for the one before.
void choose_for_lanes(float* scores, Index tokens, Index experts, Index k, std::int64_t* chosen, u8* mask) {
  for (Index expert = 0; expert < experts; ++expert) {
    float* own = scores + expert * kChunk;
    hn::Store(hn::BitCast(kF32, keys_of(hn::Load(kF32, own))), kF32, own);
  }
  for (Index slot = 0; slot < k; ++slot) {
    I32s best = hn::Set(kI32, kTaken);
    I32s best_expert = hn::Zero(kI32);
    for (Index expert = 0; expert < experts; ++expert) {
      const I32s keys = hn::BitCast(kI32, hn::Load(kF32, scores + expert * kChunk));
      best_expert = hn::IfThenElse(hn::Gt(keys, best), hn::Set(kI32, static_cast<std::int32_t>(expert)), best_expert);
      best = hn::Max(best, keys);
    }
    HWY_ALIGN std::int32_t found[kLanes];
    hn::Store(best_expert, kI32, found);
    for (Index token = 0; token < tokens; ++token) {
      chosen[token * k + slot] = found[token];
      mask[token * experts + found[token]] = 1;
      scores[found[token] * kChunk + token] = std::bit_cast<float>(kTaken);
    }
  }
}

/// `scratch` holds `kChunk` floats for each expert.
void choose_for_tokens(const Matrix& scores, Index k, std::int64_t* chosen, u8* mask, float* scratch) {
  const Index experts = scores.cols;
  std::memset(mask, 0, scores.rows * experts);
  for (Index first = 0; first < scores.rows; first += kChunk) {
    const Index end = std::min(first + kChunk, scores.rows);
    read_region(scores.transposed(), {0, first, experts, end - first}, scratch, kChunk);
    for (Index token = first; token < end; token += kLanes) {
      choose_for_lanes(scratch + token - first, std::min(kLanes, end - token), experts, k, chosen + token * k,
                       mask + token * experts);
    }
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void top_k(const Context& ctx, const Matrix& scores, Index k, std::int64_t* chosen, std::uint8_t* mask) {
  constexpr Index kTokensATask = 64;  // the widest chunk
  const int threads = threads_for(ctx, static_cast<double>(scores.rows * scores.cols) * static_cast<double>(4 + k) / 8);
  const Scratch scratch(ctx, threads, kTokensATask * scores.cols * size_of(DType::kFloat32));
  auto* kernel = NYBBLE_KERNEL(choose_for_tokens);
  parallel_for(threads, ceil_div(scores.rows, kTokensATask), [&](Index task, int thread) {
    const Index first = task * kTokensATask;
    kernel(scores.slice(first, std::min(kTokensATask, scores.rows - first)), k, chosen + first * k,
           mask + first * scores.cols, scratch.of<float>(thread));
  });
}

}  // namespace nybble::cpu
#endif
