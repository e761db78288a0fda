// Floating-point reductions in a fixed order.
#pragma once

#include "cuda/kernels/device.h"

namespace nybble::cuda {

struct Plus {
  NYBBLE_DEVICE float operator()(float a, float b) const { return a + b; }
};

/// Folds `value` over each aligned group of `kLanes` lanes with a commutative `join`, and gives all of them the result.
template <int kLanes, class Join>
NYBBLE_DEVICE float fold_lanes(float value, Join join) {
  NYBBLE_UNROLL
  for (int span = 1; span < kLanes; span *= 2) {
    value = join(value, numerics::from_bits(shuffle(numerics::to_bits(value), (thread_index() % kWarp) ^ span)));
  }
  return value;
}

/// The same over the block. `slots` is shared memory, a float for each warp, that no earlier call has used.
template <class Join>
NYBBLE_DEVICE float fold_block(float value, float* slots, Join join) {
  value = fold_lanes<kWarp>(value, join);
  if (thread_index() % kWarp == 0) {
    slots[thread_index() / kWarp] = value;
  }
  barrier();
  return fold_lanes<kThreads / kWarp>(slots[thread_index() % (kThreads / kWarp)], join);
}

}  // namespace nybble::cuda
