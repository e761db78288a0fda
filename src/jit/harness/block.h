// The host harness runs each thread of a GPU kernel as a fiber. This is what a kernel and the scheduler share.
#pragma once

namespace nybble::harness {

using Lanes = unsigned long long;  ///< a bit for each lane of a warp

inline constexpr int kPostedWords = 8;

struct Extent {
  unsigned x = 1;
  unsigned y = 1;
  unsigned z = 1;

  [[nodiscard]] constexpr unsigned long long count() const { return 1ULL * x * y * z; }
};

enum class State : unsigned char {
  kReady,
  kAtWarp,
  kAtBlock,
  kAtSyncthreads,  ///< like `kAtBlock`, but all must wait on the same line
  kAtGrid,
  kPolling,  ///< waits for another thread to change memory
  kFailed,
  kDone
};

struct Thread {
  Extent index;
  int rank;
  State state;
  int line;     ///< where it waits
  Lanes lanes;  ///< those that it waits for, or 0 for those on the same line. Afterwards, those that came
  unsigned posted[kPostedWords];
  unsigned shown[kPostedWords];  ///< `posted` as of the last meeting, since this thread may run ahead of its readers
  int polls;
  const volatile void* polled;
};

struct Block {
  Extent index;
  Extent size;
  Extent grid;
  Thread* threads;
  Thread* thread;  ///< the one that runs
  unsigned char* shared;
  int votes;  ///< the threads that posted 1 at the last barrier
  bool has_progressed;
  const char* failure;
  void (*yield)(Block*);

  void wait(State state, int line) {
    thread->state = state;
    thread->line = line;
    yield(this);
  }

  /// Shows `values` to `lanes`, and returns those of them that have not exited.
  Lanes meet(Lanes lanes, const unsigned* values, int count, int line) {
    for (int i = 0; i < count; ++i) {
      thread->posted[i] = values[i];
    }
    thread->lanes = lanes;
    wait(State::kAtWarp, line);
    return thread->lanes;
  }

  /// Ends the launch with an error.
  [[noreturn]] void fail(const char* reason, int line) {
    failure = reason;
    wait(State::kFailed, line);
    __builtin_trap();
  }
};

/// Runs the block's current thread. `arguments` point to the values of the kernel's parameters.
using Entry = void(Block* block, const void* const* arguments);

/// What compiled code exports about each of its kernels.
struct Kernel {
  Entry* entry;
  const unsigned long long* parameters;  ///< each a `jit::Parameter`, and then 0
};

}  // namespace nybble::harness
