#include "jit/host_grid.h"

#include <semaphore.h>
#include <algorithm>
#include <deque>
#include <exception>
#include <optional>
#include <thread>

#include "jit/block_runner.h"

namespace nybble::jit {
namespace {

using harness::State;

/// Calls it a deadlock when threads have polled some 2^26 times, and no atomic has changed memory meanwhile.
class Watchdog {
 public:
  void wake_pollers(BlockRunner& block) {
    if (block.take_progress()) {
      reset();
    }
    if (wakes_ > 1 << 16 && turns_ > 16) {
      block.fail("deadlock: nothing changes the memory that threads poll");
    }
    wakes_ += block.release(State::kPolling);
  }
  void end_turn() { ++turns_; }
  void reset() { wakes_ = turns_ = 0; }

 private:
  long long wakes_ = 0;
  int turns_ = 0;
};

void run_in_order(const HostGrid& grid) {
  BlockRunner block(grid);
  for (unsigned long long index = 0; index < grid.blocks.count(); ++index) {
    block.start(index);
    for (Watchdog watchdog; block.advance() != State::kDone; watchdog.end_turn()) {
      watchdog.wake_pollers(block);
    }
  }
}

/// Not std::binary_semaphore, which can lose a wake-up in libstdc++.
class Baton {
 public:
  Baton() { sem_init(&semaphore_, 0, 0); }
  Baton(const Baton&) = delete;
  Baton& operator=(const Baton&) = delete;
  ~Baton() { sem_destroy(&semaphore_); }

  void pass() { sem_post(&semaphore_); }
  void take() {
    while (sem_wait(&semaphore_) != 0) {
    }
  }

 private:
  sem_t semaphore_{};
};

/// A block on a thread of its own, which gives it its own `__shared__` variables. It runs only while `advance` waits.
class ResidentBlock {
 public:
  ResidentBlock(const HostGrid& grid, unsigned long long index)
      : thread_([this, &grid, index] { serve(grid, index); }) {}
  ResidentBlock(const ResidentBlock&) = delete;
  ResidentBlock& operator=(const ResidentBlock&) = delete;
  ~ResidentBlock() {
    is_stopping_ = true;
    to_block_.pass();
    thread_.join();
  }

  void advance() {
    to_block_.pass();
    to_caller_.take();
    if (failure_) {
      std::rethrow_exception(failure_);
    }
  }

  [[nodiscard]] State state() const { return state_; }
  BlockRunner& runner() { return *runner_; }

 private:
  void serve(const HostGrid& grid, unsigned long long index) {
    for (to_block_.take(); !is_stopping_; to_block_.take()) {
      try {
        if (!runner_) {
          runner_ = std::make_unique<BlockRunner>(grid);
          runner_->start(index);
        }
        state_ = runner_->advance();
      } catch (...) {
        failure_ = std::current_exception();
      }
      to_caller_.pass();
    }
  }

  Baton to_block_;
  Baton to_caller_;
  bool is_stopping_ = false;
  State state_ = State::kReady;
  std::exception_ptr failure_;
  std::unique_ptr<BlockRunner> runner_;
  std::thread thread_;
};

void run_together(const HostGrid& grid) {
  std::deque<ResidentBlock> blocks;
  for (unsigned long long index = 0; index < grid.blocks.count(); ++index) {
    blocks.emplace_back(grid, index);
  }
  const auto count = [&](State state) { return std::ranges::count(blocks, state, &ResidentBlock::state); };
  for (Watchdog watchdog; count(State::kDone) != std::ssize(blocks); watchdog.end_turn()) {
    const bool have_met = count(State::kAtGrid) == std::ssize(blocks);
    if (!have_met && count(State::kAtGrid) + count(State::kDone) == std::ssize(blocks)) {
      std::ranges::find(blocks, State::kAtGrid, &ResidentBlock::state)
          ->runner()
          .fail("deadlock: other blocks have exited before a grid sync");
    }
    for (ResidentBlock& block : blocks) {
      if (have_met) {
        block.runner().release(State::kAtGrid);
      } else if (block.state() == State::kPolling) {
        watchdog.wake_pollers(block.runner());
      } else if (block.state() != State::kReady) {
        continue;
      }
      block.advance();
      if (have_met || block.runner().take_progress()) {
        watchdog.reset();
      }
    }
  }
}

}  // namespace

void run_on_host(const HostGrid& grid) {
  if (grid.cooperative) {
    run_together(grid);
  } else {
    run_in_order(grid);
  }
}

}  // namespace nybble::jit
