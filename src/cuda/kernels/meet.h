// A barrier among the GPUs of one host. Each raises its word in every other's memory, and so polls only its own.
#pragma once

#include "cuda/kernels/collective_arguments.h"
#include "cuda/kernels/device.h"

namespace nybble::cuda {

#if NYBBLE_SM
NYBBLE_DEVICE void store_release(u32* flag, u32 count) {
  asm volatile("fence.proxy.alias; st.release.sys.global.u32 [%0], %1;" : : "l"(flag), "r"(count) : "memory");
}

NYBBLE_DEVICE u32 load_acquire(const u32* flag) {
  u32 count;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(count) : "l"(flag) : "memory");
  return count;
}

NYBBLE_DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

NYBBLE_DEVICE void abandon(int late) {
  printf("nybble: the GPU of rank %d did not answer within the timeout\n", late);
  __trap();
}
#else
NYBBLE_DEVICE void store_release(u32* flag, u32 count) { __atomic_store_n(flag, count, __ATOMIC_RELEASE); }
NYBBLE_DEVICE u32 load_acquire(const u32* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }
NYBBLE_DEVICE void abandon(int /*late*/) { __builtin_trap(); }

#ifdef NYBBLE_HOST_HARNESS
extern "C" int usleep(unsigned microseconds);
#endif

/// The harness counts time by the naps in which it lets the other ranks run.
NYBBLE_DEVICE u64 nanoseconds() {
#ifdef NYBBLE_HOST_HARNESS
  static u64 now = 0;
  usleep(100);
  return now += 100000;
#else
  return __builtin_readcyclecounter();
#endif
}
#endif

template <MeetConfig kConfig>
NYBBLE_DEVICE void meet(const MeetConfig::Arguments& arguments) {
  const int peer = thread_index();
  if (peer < arguments.ranks) {
    store_release(arguments.flags[peer] + arguments.rank, arguments.count);
  }
  barrier();
  if (peer < arguments.ranks) {
    const u64 began = nanoseconds();
    while (static_cast<int>(load_acquire(arguments.flags[arguments.rank] + peer) - arguments.count) < 0) {
      if (nanoseconds() - began > arguments.nanoseconds) {
        abandon(peer);  // going on would give a wrong sum
      }
    }
  }
}

}  // namespace nybble::cuda
