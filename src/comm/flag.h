// A counter in shared memory that one rank raises and others wait for.
#pragma once

#include <atomic>
#include <functional>

#include "nybble/communicator.h"

namespace nybble::comm {

/// Zeroed memory is a flag at 0. Counts wrap around.
class Flag {
 public:
  /// Publishes all that this thread has written. `wake` must follow before this thread sleeps or returns.
  void raise(std::uint32_t count) { count_.store(count, std::memory_order_release); }
  /// Apart from `raise` because it waits for every store to land, which is time better spent looking at other flags.
  void wake();

  [[nodiscard]] bool has_reached(std::uint32_t count) const {
    return static_cast<std::int32_t>(count_.load(std::memory_order_acquire) - count) >= 0;
  }

  /// Looks for about as long as a running rank takes to answer.
  [[nodiscard]] bool spin_until(std::uint32_t count) const;
  /// Gives the core to whoever wants it, and then sleeps. Between sleeps it calls `check`, which may throw.
  void await(std::uint32_t count, const std::function<void()>& check);

 private:
  std::atomic<std::uint32_t> count_;
  std::atomic<std::uint32_t> sleepers_;
};

}  // namespace nybble::comm
