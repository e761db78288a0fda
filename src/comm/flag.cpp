#include "comm/flag.h"

#include <thread>

#include "comm/host.h"

namespace nybble::comm {
namespace {

using Clock = std::chrono::steady_clock;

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

/// Beside busy programs a yield loses a whole time slice, where a sleeper gets the core back when it is woken. So after
/// a slow one this refuses for long enough that such losses stay a small share of the time.
bool yield_if_cheap(Clock::time_point now) {
  constexpr Seconds kSlow{1e-3};
  constexpr Clock::duration kLongestCounted = std::chrono::milliseconds(20);
  thread_local Clock::time_point refuses_until;
  if (now < refuses_until) {
    return false;
  }
  std::this_thread::yield();
  if (const Clock::duration lost = Clock::now() - now; lost > kSlow) {
    refuses_until = now + 30 * std::min(lost, kLongestCounted);
  }
  return true;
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
  const Clock::time_point began = Clock::now();
  while (!has_reached(count)) {
    if (const Clock::time_point now = Clock::now(); now - began < kYielding && yield_if_cheap(now)) {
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
