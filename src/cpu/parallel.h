// The one way in which CPU kernels use threads.
#pragma once

#include <atomic>

#include "core/arithmetic.h"
#include "nybble/context.h"

namespace nybble::cpu {

/// Holds this thread at round-to-nearest with subnormals kept, whatever the host program has set.
class DefaultFloatMode {
 public:
  DefaultFloatMode();
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode();

 private:
  std::uint64_t saved_;
};

/// How many threads are worth starting for about `cycles` of work. Always 1 in a forked child, whose OpenMP pool
/// has lost its threads and would hang.
int threads_for(const Context& ctx, double cycles);

/// Calls `work(data)` on each of at most `threads` threads of the OpenMP pool, this one among them, and waits for all.
void run_on_pool(int threads, void (*work)(void*), void* data);

/// Which of the threads of `run_on_pool` this is.
int thread_number();

/// Calls `body(index, thread)` for each index below `count`, with `thread` below `threads`. `body` must not throw.
template <class Body>
void parallel_for(int threads, Index count, const Body& body) {
  if (threads <= 1 || count <= 1) {
    const DefaultFloatMode mode;
    for (Index i = 0; i < count; ++i) {
      body(i, 0);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);
    return;
  }
  // Runs long enough to stream through memory, and short enough that a delayed thread holds nobody up.
  const Index run = std::max<Index>(count / (Index{16} * threads), 1);
  struct alignas(64) {  // a cache line of its own
    std::atomic<Index> index{0};
  } next;
  auto work = [&] {
    const DefaultFloatMode mode;
    const int thread = thread_number();
    for (Index first = next.index.fetch_add(run); first < count; first = next.index.fetch_add(run)) {
      for (Index i = first, end = std::min(first + run, count); i < end; ++i) {
        body(i, thread);
      }
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // publishes streaming stores
  };
  run_on_pool(threads, [](void* erased) { (*static_cast<decltype(work)*>(erased))(); }, &work);
}

/// One uninitialised, 64-byte-aligned slab for each thread.
class Scratch {
 public:
  Scratch(const Context& ctx, int threads, Index bytes_each)
      : stride_(round_up(bytes_each, 64)), memory_(ctx.empty({threads * stride_}, DType::kUInt8)) {}

  template <class T = std::byte>
  [[nodiscard]] T* of(int thread) const {
    return static_cast<T*>(static_cast<void*>(memory_.as<std::byte>() + thread * stride_));
  }

 private:
  Index stride_;
  Tensor memory_;
};

}  // namespace nybble::cpu
