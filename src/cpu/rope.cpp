// Rotary embeddings. A position's sines and cosines are worked out once, for all the heads and tokens that share it.
#include "core/rope.h"

#include "cpu/parallel.h"
#include "cpu/targets.h"
#include "nybble/numerics/trigonometry.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/rope.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// A channel becomes itself times its cosine, plus its partner times its signed sine. Both can be read, and the sines
/// written, up to a vector past `count`.
struct Factors {
  float* cosines;
  float* sines;
  Index count;
};

HWY_INLINE void fill_sines(const float* HWY_RESTRICT angles, Index count, float* HWY_RESTRICT sines,
                           float* HWY_RESTRICT cosines) {
  for (Index i = 0; i < count; ++i) {
    const numerics::SineCosine turn = numerics::sine_cosine(angles[i]);
    sines[i] = turn.sine;
    cosines[i] = turn.cosine;
  }
}

void fill_for_neighbours(const float* angles, bool backward, Factors factors) {
  fill_sines(angles, factors.count, factors.sines, factors.cosines);
  for (Index i = 0; i < factors.count; i += kLanes) {
    const F32s sines = hn::LoadU(kF32, factors.sines + i);
    const F32s forward = hn::OddEven(sines, hn::Neg(sines));
    hn::StoreU(backward ? hn::Reverse2(kF32, forward) : forward, kF32, factors.sines + i);
  }
}

void fill_for_halves(const float* angles, bool backward, Factors factors) {
  const Index half = factors.count / 2;
  float* first_sines = factors.sines + (backward ? half : 0);
  float* second_sines = factors.sines + (backward ? 0 : half);
  fill_sines(angles + half, half, second_sines, factors.cosines + half);
  const bool repeats = std::memcmp(angles, angles + half, half * sizeof(float)) == 0;
  if (!repeats) {
    fill_sines(angles, half, first_sines, factors.cosines);
  }
  for (Index i = 0; i < half; i += kLanes) {
    store_floats(hn::Neg(hn::LoadU(kF32, (repeats ? second_sines : first_sines) + i)), first_sines + i, half - i);
    store_floats(hn::LoadU(kF32, factors.cosines + (repeats ? half : 0) + i), factors.cosines + i, half - i);
  }
}

template <class T>
HWY_INLINE void store_turned(F32s own, F32s partners, Factors factors, T* head, Index first, Index count) {
  const F32s turned = hn::Add(hn::Mul(own, hn::LoadU(kF32, factors.cosines + first)),
                              hn::Mul(partners, hn::LoadU(kF32, factors.sines + first)));
  if constexpr (hwy::IsSame<T, BFloat16>()) {
    // `narrow` without its test for NaN. Here the low half of a NaN is always zero, so rounding cannot carry out of it.
    const U32s bits = hn::BitCast(kU32, turned);
    const U32s odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(kU32, 1));
    const U32s rounded = hn::ShiftRight<16>(hn::Add(hn::Add(bits, hn::Set(kU32, 0x7FFF)), odd));
    store_up_to(hn::TruncateTo(kHalfU16, rounded), kHalfU16, pointer_cast<u16>(head + first), count);
  } else {
    store_floats(turned, head + first, count);
  }
}

template <bool kInterleaved, class T>
HWY_INLINE void turn_head(const T* x, Index channels, Factors factors, T* out) {
  const Index span = kInterleaved ? factors.count : factors.count / 2;
  const auto turn = [&](Index first, Index count) HWY_ATTR {
    const F32s u = load_floats(x + first, count);
    const F32s v = kInterleaved ? hn::Reverse2(kF32, u) : load_floats(x + span + first, count);
    store_turned(u, v, factors, out, first, count);
    if constexpr (!kInterleaved) {
      store_turned(v, u, factors, out, span + first, count);
    }
  };
  Index first = 0;
  for (; first + kLanes <= span; first += kLanes) {
    turn(first, kLanes);
  }
  if (HWY_UNLIKELY(first < span)) {
    turn(first, span - first);
  }
  if (HWY_UNLIKELY(factors.count < channels)) {
    std::memcpy(out + factors.count, x + factors.count, (channels - factors.count) * sizeof(T));
  }
}

template <bool kInterleaved, class T>
void turn_token(const TensorView& x, Index outer, Index inner, Factors factors, const TensorView& out) {
  const Index heads = x.shape[3];
  const Index channels = x.shape[4];
  const Index x_stride = x.strides[3];
  const Index out_stride = out.strides[3];
  for (Index group = 0; group < x.shape[2]; ++group) {
    const auto start = [&](const TensorView& view) {
      return view.as<T>() + outer * view.strides[0] + inner * view.strides[1] + group * view.strides[2];
    };
    const T* from = start(x);
    T* to = start(out);
    for (Index head = 0; head < heads; ++head, from += x_stride, to += out_stride) {
      turn_head<kInterleaved>(from, channels, factors, to);
    }
  }
}

/// `scratch` holds 2 r + `kLanes` floats.
bool turn_tokens(const TensorView& x, const TensorView& angles, const RopeOptions& options, const TensorView& out,
                 Index first, Index last, float* scratch) {
  const Index rotated = angles.shape[1];
  std::fill_n(scratch + 2 * rotated, kLanes, 0.0F);
  Index filled = -1;
  for (Index token = first; token < last; ++token) {
    const Index outer = token / x.shape[1];
    const Index inner = token % x.shape[1];
    const Index position = options.positions ? (*options.positions)[token] : (options.sequence_first ? outer : inner);
    if (position >= angles.shape[0]) {
      return false;
    }
    const Factors factors{scratch, scratch + rotated, position < 0 ? 0 : rotated};
    if (position >= 0 && position != filled) {
      const float* row = angles.as<float>() + position * angles.strides[0];
      (options.interleaved ? fill_for_neighbours : fill_for_halves)(row, options.backward, factors);
      filled = position;
    }
    with_element_type(x.dtype, [&]<class T>(T*) HWY_ATTR {
      (options.interleaved ? turn_token<true, T> : turn_token<false, T>)(x, outer, inner, factors, out);
    });
  }
  return true;
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

bool rope(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options,
          const TensorView& out) {
  constexpr Index kTokensATask = 16;
  constexpr Index kWidestVector = 16;
  const Index tokens = x.shape[0] * x.shape[1];
  const int threads = threads_for(ctx, 0.3 * static_cast<double>(x.count()));
  const Scratch scratch(ctx, threads, (2 * angles.shape[1] + kWidestVector) * size_of(DType::kFloat32));
  auto* kernel = NYBBLE_KERNEL(turn_tokens);
  std::atomic<bool> in_range = true;
  parallel_for(threads, ceil_div(tokens, kTokensATask), [&](Index task, int thread) {
    const Index first = task * kTokensATask;
    if (!kernel(x, angles, options, out, first, std::min(first + kTokensATask, tokens), scratch.of<float>(thread))) {
      in_range = false;
    }
  });
  return in_range;
}

}  // namespace nybble::cpu
#endif
