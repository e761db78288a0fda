// Runs the threads of a block as fibers. Each warp goes as far as it can alone, so a missing barrier shows.
#pragma once

#include <span>
#include <string>

#include "jit/fiber.h"
#include "jit/host_grid.h"

namespace nybble::jit {

/// Belongs to the thread that made it, as its `__shared__` variables do. Its functions throw DeviceError for a fault.
class BlockRunner {
 public:
  explicit BlockRunner(const HostGrid& grid);
  BlockRunner(const BlockRunner&) = delete;
  BlockRunner& operator=(const BlockRunner&) = delete;
  ~BlockRunner();

  void start(unsigned long long index);
  /// Runs until the block is `kDone`, has a thread that is `kPolling`, or has all its threads `kAtGrid`.
  harness::State advance();
  /// Lets the threads that are in `state` go on, and counts them.
  int release(harness::State state);
  /// Whether an atomic has changed memory, or a thread has finished, since the last call.
  bool take_progress();
  /// Throws an error that says where each thread is.
  [[noreturn]] void fail(std::string_view reason) const;

 private:
  [[noreturn]] static void run_thread();
  static void yield(harness::Block* block);

  void resume(harness::Thread& thread);
  void run_warp(std::span<harness::Thread> lanes);
  bool release_meetings(std::span<harness::Thread> lanes);
  bool release_barrier();
  [[nodiscard]] int count(harness::State state) const;

  struct Running : harness::Block {
    BlockRunner* runner;
  };

  const HostGrid& grid_;
  Running block_{};
  std::vector<harness::Thread> threads_;
  std::vector<Fiber*> fiber_of_;  ///< null for a thread that has not started or has finished
  std::vector<Fiber*> idle_;      ///< so that threads which never wait share one stack
  std::vector<std::unique_ptr<Fiber>> fibers_;
  Registers scheduler_{};
  int unfinished_ = 0;
  bool backwards_ = false;
};

}  // namespace nybble::jit
