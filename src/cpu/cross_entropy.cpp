// Each pass reads a token's logits once. The forward pass keeps a running maximum and sum in every lane.
#include "core/cross_entropy.h"

#include <cmath>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/cross_entropy.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/activation-inl.h"
#include "cpu/simd/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

struct RunningSoftmax {
  F32s largest;
  F32s sum;

  template <std::size_t kCount>
  HWY_INLINE void add(const F32s (&logits)[kCount]) {
    F32s raised = largest;
#pragma GCC unroll 8
    for (const F32s logit : logits) {
      raised = hn::Max(raised, logit);  // whether or not this drops a NaN, its exponential does not
    }
    F32s added = hn::Zero(kF32);
#pragma GCC unroll 8
    for (const F32s logit : logits) {
      added += exponential(logit - raised);
    }
    sum = hn::MulAdd(sum, exponential(largest - raised), added);
    largest = raised;
  }
};

template <class T>
HWY_INLINE void loss_of_token(const CrossEntropyJob& job, Index token, Index target) {
  constexpr Index kVectors = 8;
  const T* x = pointer_cast<const T>(job.row(token));
  const Index classes = job.logits.cols;
  RunningSoftmax softmax{splat(-numerics::kFloat32Max), hn::Zero(kF32)};  // finite, so that -Inf minus it is no NaN
  F32s total = hn::Zero(kF32);
  Index col = 0;
  for (; col + kVectors * kLanes <= classes; col += kVectors * kLanes) {
    F32s logits[kVectors];
    F32s subtotal = hn::Zero(kF32);
#pragma GCC unroll 8
    for (Index i = 0; i < kVectors; ++i) {
      logits[i] = load_floats(x + col + i * kLanes);
      subtotal += logits[i];
    }
    total += subtotal;
    softmax.add(logits);
  }
  for (; col < classes; col += kLanes) {
    const F32s logits = load_floats(x + col, classes - col);
    total += logits;
    softmax.add({select(hn::FirstN(kF32, classes - col), logits, splat(-INFINITY))});
  }
  const float largest = hn::ReduceMax(kF32, softmax.largest);
  const float sum = hn::ReduceSum(kF32, softmax.sum * exponential(softmax.largest - splat(largest)));
  const float smoothing = job.targets.smoothing;
  float loss = (1 - smoothing) * (largest - hn::GetLane(load_floats(x + target, 1)));
  if (smoothing != 0) {
    loss += smoothing * (largest - hn::ReduceSum(kF32, total) / static_cast<float>(classes));
  }
  job.losses[token] = loss + std::log(sum);
  job.normalizers[2 * token] = largest;
  job.normalizers[2 * token + 1] = sum;
}

template <class T>
HWY_INLINE void gradient_of_token(const CrossEntropyJob& job, Index token, Index target) {
  const T* x = pointer_cast<const T>(job.row(token));
  T* out = pointer_cast<T>(job.grad_logits.at(token, 0));
  const Index classes = job.logits.cols;
  const float grad = job.targets.mean ? job.losses[0] / job.normalizers[2 * job.tokens()] : job.losses[token];
  const F32s largest = splat(job.normalizers[2 * token]);
  const F32s factor = splat(grad / job.normalizers[2 * token + 1]);
  const F32s shared = splat(-grad * job.targets.smoothing / static_cast<float>(classes));
  const auto gradient = [&](F32s logits) HWY_ATTR { return hn::MulAdd(exponential(logits - largest), factor, shared); };
  const auto fill_unaligned = [&](Index col, Index end) HWY_ATTR {
    for (; col < end; col += kLanes) {
      store_pair({gradient(load_floats(x + col, end - col)), hn::Zero(kF32)}, out + col, std::min(end - col, kLanes));
    }
  };

  const bool streaming = outgrows_cache(job.grad_logits);
  Index col = streaming ? std::min<Index>(-std::bit_cast<std::uintptr_t>(out) % kCacheLine / sizeof(T), classes) : 0;
  fill_unaligned(0, col);
  for (; col + kPair <= classes; col += kPair) {
    const Pair logits = load_pair(x + col);
    stream_pair({gradient(logits.low), gradient(logits.high)}, out + col, streaming);
  }
  fill_unaligned(col, classes);
  store_floats(gradient(load_floats(x + target, 1)) - splat(grad * (1 - job.targets.smoothing)), out + target, 1);
}

void run_token(const CrossEntropyJob& job, Index token) {
  const Index target = job.targets.classes[token];
  if (target != job.targets.ignored) {
    with_element_type(job.logits.dtype, [&]<class T>(T*) HWY_ATTR {
      job.is_backward() ? gradient_of_token<T>(job, token, target) : loss_of_token<T>(job, token, target);
    });
  } else if (job.is_backward()) {
    std::memset(job.grad_logits.at(token, 0), 0, job.logits.cols * size_of(job.logits.dtype));
  } else {
    job.losses[token] = job.normalizers[2 * token] = job.normalizers[2 * token + 1] = 0;
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void cross_entropy_pass(const Context& ctx, const CrossEntropyJob& job) {
  const Index classes = job.logits.cols;
  for (const Index target : job.targets.classes) {
    if ((target < 0 || target >= classes) && target != job.targets.ignored) {
      throw ValueError("cross_entropy: a target is ", target, ", expected 0 to ", classes - 1, ", or ",
                       job.targets.ignored, " to ignore it");
    }
  }
  auto* kernel = NYBBLE_KERNEL(run_token);
  parallel_for(threads_for(ctx, 0.3 * static_cast<double>(job.tokens() * (classes + 256))), job.tokens(),
               [&](Index token, int) { kernel(job, token); });
  if (job.mean != nullptr) {
    const DefaultFloatMode mode;
    const auto counted = static_cast<double>(
        std::max<Index>(job.tokens() - std::ranges::count(job.targets.classes, job.targets.ignored), 1));
    *job.mean = static_cast<float>(std::accumulate(job.losses, job.losses + job.tokens(), 0.0) / counted);
    job.normalizers[2 * job.tokens()] = static_cast<float>(counted);
  }
}

}  // namespace nybble::cpu
#endif
