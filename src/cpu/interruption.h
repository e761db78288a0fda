// Ends the parallel loops of one operation early. Their bodies cannot throw, so the cause waits here.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <thread>

#include "nybble/heartbeat.h"

namespace nybble::cpu {

class Interruption {
 public:
  /// For about `cycles` of work. Short work never reads the clock or calls the heartbeat.
  explicit Interruption(double cycles) {
    constexpr double kLongWork = 1e7;
    if (cycles > kLongWork) {
      listen();
    }
  }

  /// Any thread may ask, between two pieces of work. On the one that made this, it calls the heartbeat if that is due.
  [[nodiscard]] bool is_requested() {
    if (heartbeat_ != nullptr) {
      beat();
    }
    return is_requested_.load(std::memory_order_relaxed);
  }

  /// From a handler: the exception that it has caught is the cause, unless there is one already.
  void request();

  /// Once the loops have ended: throws the cause, if there is one.
  void rethrow() const {
    if (cause_) {
      std::rethrow_exception(cause_);
    }
  }

 private:
  void listen();
  void beat();

  Heartbeat heartbeat_ = nullptr;
  std::thread::id listener_;
  std::chrono::steady_clock::time_point next_beat_;
  std::atomic<bool> is_requested_ = false;
  std::exception_ptr cause_;
};

}  // namespace nybble::cpu
