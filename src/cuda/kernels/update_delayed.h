// The delayed-scaling update of a whole model: one block a tensor.
#pragma once

#include "cuda/kernels/device.h"

namespace nybble::cuda {

template <auto kConfig>
NYBBLE_DEVICE void update_delayed(const typename decltype(kConfig)::Arguments& arguments) {
  const DelayedEntry entry = arguments.entries[block_index()];
  const int length = arguments.length;
  const u32 newest = entry.history[0];
  if ((newest & ~numerics::kSignBit) == 0 || !numerics::is_finite(numerics::from_bits(newest))) {
    barrier();
    if (thread_index() == 0) {
      entry.history[0] = 0;
    }
    return;
  }
  u32 largest = newest & ~numerics::kSignBit;
  for (int start = 0; start < length; start += kThreads) {
    const int at = start + thread_index();
    const u32 next = at + 1 < length ? entry.history[at + 1] : newest;
    largest = arguments.use_maximum != 0 ? numerics::larger(largest, next & ~numerics::kSignBit) : largest;
    barrier();  // every read of this piece, and of the newest amax, comes before a write to it
    if (at < length) {
      entry.history[at] = at == 0 ? 0 : next;
    }
  }
  largest = block_max(largest, reinterpret_cast<u32*>(shared_memory()));
  if (thread_index() == 0) {
    *entry.multiplier = numerics::next_multiplier(*entry.multiplier, numerics::from_bits(largest), entry.target);
  }
}

}  // namespace nybble::cuda
