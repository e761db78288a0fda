// CUDA C++'s qualifiers, thread model and atomics, for the host's compiler.
#pragma once

#include "jit/harness/block.h"
#include "jit/harness/math.h"

#define NYBBLE_ON_HOST 1
#define __global__
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks that are resident together each have a thread of the operating system.
#define __shared__ thread_local
#define assert(...) \
  ((__VA_ARGS__) ? void() : nybble::harness::running->fail("assertion failed: " #__VA_ARGS__, __LINE__))

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : dim3(v.x, v.y, v.z) {}
};

// Variables rather than macros, so that a debugger can read them.
inline thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
inline constexpr int warpSize = 32;

namespace nybble::harness {

inline thread_local Block* running;

inline uint3 vector_of(Extent e) { return {e.x, e.y, e.z}; }
inline void resume() { threadIdx = vector_of(running->thread->index); }
inline int lane() { return running->thread->rank % warpSize; }
inline const unsigned* shown_by(int other) { return (running->thread - lane() + other)->shown; }

inline void wait(State state, int line) {
  running->wait(state, line);
  resume();
}

inline int barrier(State state, bool vote, int line) {
  running->thread->posted[0] = vote;
  wait(state, line);
  return running->votes;
}

template <class T>
unsigned meet(unsigned mask, const T& value, int line) {
  static_assert(sizeof(T) <= sizeof(Thread::posted));
  unsigned words[(sizeof(T) + 3) / 4] = {};
  __builtin_memcpy(words, &value, sizeof(T));
  const Lanes met = running->meet(mask, words, sizeof(words) / 4, line);
  resume();
  return static_cast<unsigned>(met);
}

/// A lane that takes no part gives all ones, which is NaN, where a GPU's result would be undefined.
template <class T>
T shuffle(unsigned mask, T value, int source, int line) {
  if ((meet(mask, value, line) >> source & 1) != 0) {
    __builtin_memcpy(static_cast<void*>(&value), shown_by(source), sizeof(T));
  } else {
    __builtin_memset(static_cast<void*>(&value), 0xFF, sizeof(T));
  }
  return value;
}

/// Calls `visit(lane, its value)` for each lane that meets.
template <class T, class Visit>
void gather(unsigned mask, T value, int line, Visit visit) {
  for (unsigned left = meet(mask, value, line); left != 0; left &= left - 1) {
    __builtin_memcpy(static_cast<void*>(&value), shown_by(__builtin_ctz(left)), sizeof(T));
    visit(__builtin_ctz(left), value);
  }
}

template <class T, class Combine>
T reduce(unsigned mask, T value, int line, Combine combine) {
  bool is_first = true;
  gather(mask, value, line, [&](int, T other) {
    value = is_first ? other : combine(value, other);
    is_first = false;
  });
  return value;
}

/// A thread that keeps asking about one address gives way to the others.
inline void poll(const volatile void* address, int line) {
  constexpr int kPatience = 1024;
  Thread& thread = *running->thread;
  thread.polls = thread.polled == address ? thread.polls + 1 : 0;
  thread.polled = address;
  if (thread.polls == kPatience) {
    thread.polls = 0;
    wait(State::kPolling, line);
  }
}

/// Only one thread of a launch runs at a time, so this is atomic. `polling_line` is 0 for operations that never poll.
template <class T>
T exchange(T* address, T value, int polling_line) {
  const T old = *address;
  *address = value;
  if (__builtin_memcmp(&old, &value, sizeof(T)) != 0) {
    running->has_progressed = true;
  } else if (polling_line != 0) {
    poll(address, polling_line);
  }
  return old;
}

template <class T>
struct Identity {
  using Type = T;
};
template <class T>
using Same = typename Identity<T>::Type;

/// What `extern __shared__` arrays are bound to.
struct DynamicShared {
  template <class Array>
  operator Array&() const {
    return *reinterpret_cast<Array*>(running->shared);
  }
};

template <class... Parameters>
void call(void (*kernel)(Parameters...), const void* const* arguments) {
  struct InOrder {
    InOrder(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
  };
  [[maybe_unused]] const auto next = [&] { return *arguments++; };
  InOrder{kernel, *static_cast<const Parameters*>(next())...};
}

template <auto kKernel>
void enter(Block* block, const void* const* arguments) {
  running = block;
  blockIdx = vector_of(block->index);
  blockDim = vector_of(block->size);
  gridDim = vector_of(block->grid);
  resume();
  call(kKernel, arguments);
}

template <unsigned long long... kValues>
inline constexpr unsigned long long kZeroEnded[] = {kValues..., 0};

template <auto kKernel, template <unsigned long long...> class Signature, unsigned long long... kParameters>
constexpr Kernel describe(Signature<kParameters...>) {
  return {enter<kKernel>, kZeroEnded<kParameters...>};
}

}  // namespace nybble::harness

#define NYBBLE_LINE int line = __builtin_LINE()

[[noreturn]] inline void __trap(NYBBLE_LINE) { nybble::harness::running->fail("trapped", line); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}
inline void __nanosleep(unsigned, NYBBLE_LINE) {
  nybble::harness::poll(nybble::harness::running->thread->polled, line);
}

inline int __syncthreads_count(int vote, NYBBLE_LINE) {
  return nybble::harness::barrier(nybble::harness::State::kAtSyncthreads, vote != 0, line);
}
inline void __syncthreads(NYBBLE_LINE) { __syncthreads_count(0, line); }
inline int __syncthreads_or(int vote, NYBBLE_LINE) { return __syncthreads_count(vote, line) != 0; }
inline int __syncthreads_and(int vote, NYBBLE_LINE) { return __syncthreads_count(!vote, line) == 0; }

inline void __syncwarp(unsigned mask = ~0U, NYBBLE_LINE) { nybble::harness::meet(mask, 0, line); }
inline unsigned __activemask(NYBBLE_LINE) { return nybble::harness::meet(0, 0, line); }

template <class T>
unsigned __match_any_sync(unsigned mask, T value, NYBBLE_LINE) {
  unsigned same = 0;
  nybble::harness::gather(mask, value, line, [&](int lane, T other) { same |= unsigned{other == value} << lane; });
  return same;
}

inline unsigned __ballot_sync(unsigned mask, int vote, NYBBLE_LINE) {
  const unsigned own = vote != 0 ? 1U << nybble::harness::lane() : 0;
  return nybble::harness::reduce(mask, own, line, [](unsigned a, unsigned b) { return a | b; });
}
inline int __any_sync(unsigned mask, int vote, NYBBLE_LINE) { return __ballot_sync(mask, vote, line) != 0; }
inline int __all_sync(unsigned mask, int vote, NYBBLE_LINE) { return __ballot_sync(mask, !vote, line) == 0; }

// `own` is the lane's place among `width` lanes, and `source` the place that it reads.
#define NYBBLE_SHUFFLE(name, source)                                               \
  template <class T>                                                               \
  T name(unsigned mask, T value, int operand, int width = warpSize, NYBBLE_LINE) { \
    const int own = nybble::harness::lane() % width;                               \
    const int first = nybble::harness::lane() - own;                               \
    return nybble::harness::shuffle(mask, value, first + (source), line);          \
  }
NYBBLE_SHUFFLE(__shfl_sync, operand&(width - 1))
NYBBLE_SHUFFLE(__shfl_up_sync, own >= operand ? own - operand : own)
NYBBLE_SHUFFLE(__shfl_down_sync, own + operand < width ? own + operand : own)
NYBBLE_SHUFFLE(__shfl_xor_sync, ((first + own) ^ operand) < first + width ? ((first + own) ^ operand) - first : own)

#define NYBBLE_REDUCE(name, ...)                                                             \
  template <class T>                                                                         \
  T __reduce_##name##_sync(unsigned mask, T value, NYBBLE_LINE) {                            \
    return nybble::harness::reduce(mask, value, line, [](T a, T b) { return __VA_ARGS__; }); \
  }
NYBBLE_REDUCE(add, a + b)
NYBBLE_REDUCE(min, b < a ? b : a)
NYBBLE_REDUCE(max, a < b ? b : a)
NYBBLE_REDUCE(and, a& b)
NYBBLE_REDUCE(or, a | b)
NYBBLE_REDUCE(xor, a ^ b)

#define NYBBLE_ATOMIC_AT_SCOPE(name, can_poll, ...)                                   \
  template <class T>                                                                  \
  T name(T* address, nybble::harness::Same<T> value, NYBBLE_LINE) {                   \
    [[maybe_unused]] const T old = *address;                                          \
    return nybble::harness::exchange<T>(address, __VA_ARGS__, (can_poll) ? line : 0); \
  }
#define NYBBLE_ATOMIC(name, ...)                    \
  NYBBLE_ATOMIC_AT_SCOPE(name, __VA_ARGS__)         \
  NYBBLE_ATOMIC_AT_SCOPE(name##_block, __VA_ARGS__) \
  NYBBLE_ATOMIC_AT_SCOPE(name##_system, __VA_ARGS__)
NYBBLE_ATOMIC(atomicAdd, T(0.5) == T(0), old + value)
NYBBLE_ATOMIC(atomicSub, false, old - value)
NYBBLE_ATOMIC(atomicExch, true, value)
NYBBLE_ATOMIC(atomicMin, false, value < old ? value : old)
NYBBLE_ATOMIC(atomicMax, false, old < value ? value : old)
NYBBLE_ATOMIC(atomicAnd, false, old& value)
NYBBLE_ATOMIC(atomicOr, value == 0, old | value)
NYBBLE_ATOMIC(atomicXor, false, old ^ value)
NYBBLE_ATOMIC(atomicInc, false, old >= value ? 0 : old + 1)
NYBBLE_ATOMIC(atomicDec, false, old == 0 || old > value ? value : old - 1)

template <class T>
T atomicCAS(T* address, nybble::harness::Same<T> expected, nybble::harness::Same<T> value, NYBBLE_LINE) {
  return nybble::harness::exchange(address, *address == expected ? value : *address, line);
}
#define atomicCAS_block atomicCAS
#define atomicCAS_system atomicCAS

#undef NYBBLE_SHUFFLE
#undef NYBBLE_REDUCE
#undef NYBBLE_ATOMIC
#undef NYBBLE_ATOMIC_AT_SCOPE
