// Adam or SGD on many tensors of any types. A block takes part of one tensor, so no branch on a type diverges.
#pragma once

#include "cuda/kernels/memory.h"
#include "cuda/kernels/training_arguments.h"

namespace nybble::cuda {

/// What a thread takes at a time, so that a warp's accesses to float32 are contiguous chunks.
inline constexpr int kQuad = 4;
using Quad = float[kQuad];

template <int kDType>
NYBBLE_DEVICE void load_quad(void* tensor, i64 count, i64 at, Quad& values) {
  const PlainView x{tensor, 1, count, 0, 1};
  const u8* first = address_of<kDType>(x, 0, at);
  if constexpr (kDType == kFloat32) {
    const Chunk chunk = load_chunk<kDType>(x, 0, at);
    NYBBLE_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      values[i] = numerics::from_bits(chunk.words[i]);
    }
  } else if (at + kQuad <= count && is_aligned(first, 8)) {
    const u64 bits = *reinterpret_cast<const u64*>(first);
    NYBBLE_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      values[i] = widen<kDType>(static_cast<u32>(bits >> (16 * i)));
    }
  } else {
    NYBBLE_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      values[i] = at + i < count ? load_value<kDType>(x, 0, at + i) : 0;
    }
  }
}

template <int kDType>
NYBBLE_DEVICE void store_quad(void* tensor, i64 count, i64 at, const Quad& values) {
  const PlainView out{tensor, 1, count, 0, 1};
  u8* first = address_of<kDType>(out, 0, at);
  if (at + kQuad > count || !is_aligned(first, kQuad * element_bytes(kDType))) {
    NYBBLE_UNROLL
    for (int i = 0; i < kQuad; ++i) {
      if (at + i < count) {
        store_value<kDType>(out, 0, at + i, values[i]);
      }
    }
  } else if constexpr (kDType == kFloat32) {
    using numerics::to_bits;
    *reinterpret_cast<Chunk*>(first) = {
        {to_bits(values[0]), to_bits(values[1]), to_bits(values[2]), to_bits(values[3])}};
  } else {
    *reinterpret_cast<u64*>(first) =
        round_pair<kDType>(values[0], values[1]) | u64{round_pair<kDType>(values[2], values[3])} << 32;
  }
}

/// Zeros if the entry has no such tensor.
NYBBLE_DEVICE void load_role(const UpdateEntry& entry, int role, i64 at, Quad& values) {
  void* tensor = entry.tensors[role];
  const i64 count = tensor != nullptr ? entry.count : 0;
  if (entry.dtypes[role] == kFloat32) {
    load_quad<kFloat32>(tensor, count, at, values);
  } else if (entry.dtypes[role] == kBFloat16) {
    load_quad<kBFloat16>(tensor, count, at, values);
  } else {
    load_quad<kFloat16>(tensor, count, at, values);
  }
}

NYBBLE_DEVICE void store_role(const UpdateEntry& entry, int role, i64 at, const Quad& values) {
  void* tensor = entry.tensors[role];
  if (tensor == nullptr) {
    return;
  }
  if (entry.dtypes[role] == kFloat32) {
    store_quad<kFloat32>(tensor, entry.count, at, values);
  } else if (entry.dtypes[role] == kBFloat16) {
    store_quad<kBFloat16>(tensor, entry.count, at, values);
  } else {
    store_quad<kFloat16>(tensor, entry.count, at, values);
  }
}

NYBBLE_DEVICE float exact_root(float x) {
#ifdef __CUDACC__
  return __fsqrt_rn(x);
#else
  return __builtin_sqrtf(x);
#endif
}

template <bool kIsAdam>
NYBBLE_DEVICE void update_quad(const UpdateEntry& entry, const UpdateRule& rule, i64 at) {
  Quad values;
  Quad gradients;
  Quad firsts;
  Quad seconds;
  load_role(entry, UpdateEntry::kValues, at, values);
  load_role(entry, UpdateEntry::kGradient, at, gradients);
  load_role(entry, UpdateEntry::kFirstMoment, at, firsts);
  if constexpr (kIsAdam) {
    load_role(entry, UpdateEntry::kSecondMoment, at, seconds);
  }
  NYBBLE_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    float gradient = gradients[i] * rule.gradient_scale;
    gradient = rule.decay_into_gradient != 0 ? gradient + values[i] * rule.decay_into_gradient : gradient;
    firsts[i] = firsts[i] * rule.first_kept + gradient * rule.first_added;
    float direction = gradient;
    if constexpr (kIsAdam) {
      seconds[i] = seconds[i] * rule.second_kept + gradient * rule.second_added * gradient;
      direction = firsts[i] / (exact_root(seconds[i]) * rule.root_scale + rule.epsilon);
    } else if (entry.tensors[UpdateEntry::kFirstMoment] != nullptr) {
      direction = rule.look_ahead != 0 ? gradient + firsts[i] * rule.look_ahead : firsts[i];
    }
    values[i] = values[i] * rule.values_kept - direction * rule.rate;
  }
  store_role(entry, UpdateEntry::kValues, at, values);
  store_role(entry, UpdateEntry::kRoundedCopy, at, values);
  store_role(entry, UpdateEntry::kFirstMoment, at, firsts);
  if constexpr (kIsAdam) {
    store_role(entry, UpdateEntry::kSecondMoment, at, seconds);
  }
}

template <OptimizerConfig kConfig>
NYBBLE_DEVICE void optimizer(const OptimizerConfig::Arguments& arguments) {
  int index = 0;
  NYBBLE_UNROLL
  for (int step = OptimizerConfig::kCapacity / 2; step > 0; step /= 2) {
    index += index + step < arguments.entry_count && arguments.first_blocks[index + step] <= block_index() ? step : 0;
  }
  const UpdateEntry& entry = arguments.entries[index];
  const i64 first = (block_index() - arguments.first_blocks[index]) * OptimizerConfig::kBlockElements;
  const i64 end = numerics::smaller(first + OptimizerConfig::kBlockElements, entry.count);
  for (i64 at = first + thread_index() * kQuad; at < end; at += kThreads * kQuad) {
    update_quad<kConfig.is_adam != 0>(entry, arguments.rule, at);
  }
}

}  // namespace nybble::cuda
