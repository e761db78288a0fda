#include "comm/flag.h"

#include <thread>

#include "comm/host.h"

namespace nybble::comm {
namespace {

constexpr int kSpins = 128;
constexpr Seconds kYielding{200e-6};
constexpr Seconds kLongestSleep{10e-3};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

void Flag::wake() {
  // With the increment in `await`, either this sees a sleeper or the sleeper sees the new count.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_.load(std::memory_order_relaxed) != 0) {
    wake_all(count_);
  }
}

bool Flag::spin_until(std::uint32_t count) const {
  for (int i = 0; i < kSpins; ++i, relax()) {
    if (has_reached(count)) {
      return true;
    }
  }
  return false;
}

void Flag::await(std::uint32_t count, const std::function<void()>& check) {
  const auto began = std::chrono::steady_clock::now();
  while (!has_reached(count)) {
    if (std::chrono::steady_clock::now() - began < kYielding) {
      std::this_thread::yield();
      continue;
    }
    sleepers_.fetch_add(1);
    const std::uint32_t seen = count_.load();
    if (!has_reached(count)) {
      sleep_on(count_, seen, kLongestSleep);
    }
    sleepers_.fetch_sub(1);
    if (!has_reached(count)) {
      check();
    }
  }
}

}  // namespace nybble::comm
