// Work that threads hand out among themselves, inside one parallel loop. Starting a second costs microseconds.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "core/arithmetic.h"

namespace nybble::cpu {

/// Each worker goes through its own run of the items, so that it reads memory in order, and then helps the others.
class Claims {
 public:
  Claims(Index count, int workers) : count_(count), workers_(workers), taken_(workers > 1 ? workers : 0) {}

  /// Calls `body(index)` until none is left. Other workers may still be busy then.
  template <class Body>
  void take(Index worker, const Body& body) {
    if (workers_ == 1) {
      for (Index i = 0; i < count_; ++i) {
        body(i);
      }
      return;
    }
    Index done = 0;
    for (Index turn = 0; turn < std::ssize(taken_); ++turn) {
      const Index owner = (worker + turn) % workers_;
      const Index first = count_ * owner / workers_;
      const Index size = count_ * (owner + 1) / workers_ - first;
      std::atomic<Index>& taken = taken_[owner].count;
      for (Index i = taken++; i < size; i = taken++, ++done) {
        body(first + i);
      }
    }
    done_ += done;
  }

  /// Until every item is done. It waits only for workers that are running, since `take` has left nothing to claim.
  void wait() const {
    for (int spins = 0; workers_ > 1 && done_ < count_; ++spins) {
      if (spins > 20000) {
        std::this_thread::yield();
      }
    }
  }

 private:
  struct alignas(64) Counter {
    std::atomic<Index> count = 0;
  };

  Index count_;
  int workers_;
  std::vector<Counter> taken_;
  std::atomic<Index> done_ = 0;
};

}  // namespace nybble::cpu
