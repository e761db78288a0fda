// The host's version of the first group of functions in src/cuda/kernels/device.h.
#pragma once

#include "jit/harness/block.h"

#define NYBBLE_HOST_HARNESS
#define NYBBLE_DEVICE inline
#define NYBBLE_DEFINE_KERNEL(name, ...)                                                                 \
  extern "C" __attribute__((visibility("default"))) const int kEmulatedWarp = nybble::cuda::kWarp;      \
  extern "C" __attribute__((visibility("default"))) const int kArgumentBytes =                          \
      sizeof(decltype(__VA_ARGS__)::Arguments);                                                         \
  extern "C" __attribute__((visibility("default"))) void nybble_##name(nybble::harness::Block* block,   \
                                                                       const void* const* arguments) {  \
    nybble::cuda::running = block;                                                                      \
    nybble::cuda::name<__VA_ARGS__>(*static_cast<const decltype(__VA_ARGS__)::Arguments*>(*arguments)); \
  }

namespace nybble::cuda {

static harness::Block* running;

inline constexpr int kWarp = EMULATED_WARP;
inline int thread_index() { return running->thread->rank; }
inline long long block_index() { return running->index.x; }
inline void barrier() { running->wait(harness::State::kAtBlock, 0); }
inline unsigned char* shared_memory() { return running->shared; }
inline void atomic_max(unsigned* target, unsigned value) { *target = value > *target ? value : *target; }
inline void atomic_add(unsigned long long* target, unsigned long long value) { *target += value; }

/// Shows `values` to the warp, and returns a function that reads value `index` of a lane.
inline auto post_to_warp(const unsigned* values, int count) {
  constexpr harness::Lanes kAll = ~0ULL >> (64 - kWarp);
  if (running->meet(kAll, values, count, 0) != kAll) {
    running->fail("some lanes never reach a shuffle", 0);
  }
  const harness::Thread* warp = running->threads + thread_index() / kWarp * kWarp;
  return [=](int lane, int index) { return warp[lane].shown[index]; };
}

inline unsigned shuffle(unsigned value, int lane) { return post_to_warp(&value, 1)(lane, 0); }

}  // namespace nybble::cuda
