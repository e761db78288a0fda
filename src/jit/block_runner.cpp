#include "jit/block_runner.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

namespace nybble::jit {
namespace {

using harness::Lanes;
using harness::State;
using harness::Thread;

constexpr unsigned char kGarbage = 0xFF;
constexpr std::size_t kGuardBytes = 4096;

thread_local BlockRunner* starting;

/// At one address for the life of the thread, since `extern __shared__` arrays are bound to it once.
unsigned char* shared_memory() {
  struct alignas(1024) Memory {
    unsigned char bytes[HostGrid::kMaxSharedBytes + kGuardBytes];
  };
  thread_local const auto memory = std::make_unique_for_overwrite<Memory>();
  return memory->bytes;
}

harness::Extent position_in(harness::Extent extent, unsigned long long rank) {
  return {static_cast<unsigned>(rank % extent.x), static_cast<unsigned>(rank / extent.x % extent.y),
          static_cast<unsigned>(rank / extent.x / extent.y)};
}

std::string text_of(harness::Extent e) {
  std::ostringstream text;
  text << "(" << e.x << ", " << e.y << ", " << e.z << ")";
  return text.str();
}

}  // namespace

BlockRunner::BlockRunner(const HostGrid& grid) : grid_(grid), threads_(grid.block.count()), fiber_of_(threads_.size()) {
  block_.size = grid.block;
  block_.grid = grid.blocks;
  block_.threads = threads_.data();
  block_.shared = shared_memory();
  block_.yield = yield;
  block_.runner = this;
  for (int rank = 0; Thread& thread : threads_) {
    thread.index = position_in(grid.block, rank);
    thread.rank = rank++;
  }
  std::memset(block_.shared + grid.shared_bytes, kGarbage, kGuardBytes);
}

BlockRunner::~BlockRunner() { Fiber::give_back(std::move(fibers_)); }

void BlockRunner::start(unsigned long long index) {
  block_.index = position_in(grid_.blocks, index);
  backwards_ = grid_.backwards != (index % 2 == 1);
  std::memset(block_.shared, kGarbage, grid_.shared_bytes);
  for (Thread& thread : threads_) {
    thread.state = State::kReady;
  }
  unfinished_ = static_cast<int>(threads_.size());
}

void BlockRunner::run_thread() {
  BlockRunner& runner = *starting;
  runner.grid_.entry(&runner.block_, runner.grid_.arguments);
  runner.block_.wait(State::kDone, 0);
  __builtin_unreachable();
}

void BlockRunner::yield(harness::Block* block) {
  const BlockRunner& runner = *static_cast<Running*>(block)->runner;
  switch_registers(runner.fiber_of_[block->thread->rank]->registers, runner.scheduler_);
}

void BlockRunner::resume(Thread& thread) {
  Fiber*& fiber = fiber_of_[thread.rank];
  if (fiber == nullptr) {
    if (idle_.empty()) {
      idle_.push_back(fibers_.emplace_back(Fiber::borrow()).get());
    }
    fiber = idle_.back();
    idle_.pop_back();
    fiber->restart(run_thread);
    starting = this;
  }
  block_.thread = &thread;
  switch_registers(scheduler_, fiber->registers);
  if (thread.state == State::kDone) {
    idle_.push_back(std::exchange(fiber, nullptr));
    block_.has_progressed = true;
    --unfinished_;
  } else if (thread.state == State::kFailed) {
    throw DeviceError("thread ", text_of(thread.index), " of block ", text_of(block_.index), ", line ", thread.line,
                      ": ", block_.failure);
  }
}

void BlockRunner::run_warp(std::span<Thread> lanes) {
  bool has_meeting = false;
  do {
    has_meeting = false;
    for (std::size_t i = 0; i < lanes.size(); ++i) {
      Thread& thread = lanes[backwards_ ? lanes.size() - 1 - i : i];
      if (thread.state == State::kReady) {
        resume(thread);
      }
      has_meeting = has_meeting || thread.state == State::kAtWarp;
    }
  } while (has_meeting && release_meetings(lanes));
}

bool BlockRunner::release_meetings(std::span<Thread> lanes) {
  Lanes live = 0;
  Lanes waiting = 0;
  for (std::size_t lane = 0; lane < lanes.size(); ++lane) {
    live |= Lanes{lanes[lane].state != State::kDone} << lane;
    waiting |= Lanes{lanes[lane].state == State::kAtWarp} << lane;
  }
  bool has_released = false;
  while (waiting != 0) {
    const Lanes wanted = lanes[std::countr_zero(waiting)].lanes;
    const int line = lanes[std::countr_zero(waiting)].line;
    Lanes group = 0;
    for (Lanes left = waiting; left != 0; left &= left - 1) {
      const Thread& thread = lanes[std::countr_zero(left)];
      group |= thread.lanes == wanted && (wanted != 0 || thread.line == line) ? left & -left : 0;
    }
    waiting &= ~group;
    if (wanted != 0 && (group & ~wanted) != 0) {
      fail("a lane is missing from the mask that it passed");
    }
    if ((wanted & live & ~group) != 0) {
      continue;
    }
    for (Lanes left = group; left != 0; left &= left - 1) {
      Thread& thread = lanes[std::countr_zero(left)];
      std::memcpy(thread.shown, thread.posted, sizeof(thread.shown));
      thread.lanes = group;
      thread.state = State::kReady;
    }
    has_released = true;
  }
  return has_released;
}

// As on a GPU, threads that have exited need not arrive.
bool BlockRunner::release_barrier() {
  int arrived = 0;
  int votes = 0;
  int line = 0;
  bool is_divergent = false;
  for (const Thread& thread : threads_) {
    if (thread.state == State::kAtSyncthreads) {
      is_divergent = is_divergent || (line != 0 && line != thread.line);
      line = thread.line;
    }
    if (thread.state == State::kAtSyncthreads || thread.state == State::kAtBlock) {
      ++arrived;
      votes += static_cast<int>(thread.posted[0]);
    }
  }
  if (is_divergent) {
    fail("deadlock: threads wait at different calls of __syncthreads");
  }
  if (arrived != unfinished_) {
    return false;
  }
  block_.votes = votes;
  for (Thread& thread : threads_) {
    thread.state = thread.state == State::kDone ? State::kDone : State::kReady;
  }
  return true;
}

State BlockRunner::advance() {
  const std::size_t warp = grid_.warp;
  const std::size_t warps = (threads_.size() + warp - 1) / warp;
  do {
    for (std::size_t i = 0; i < warps; ++i) {
      const std::size_t first = (backwards_ ? warps - 1 - i : i) * warp;
      run_warp(std::span(threads_).subspan(first, std::min(warp, threads_.size() - first)));
    }
  } while (unfinished_ != 0 && release_barrier());

  if (unfinished_ == 0) {
    const unsigned char* guard = block_.shared + grid_.shared_bytes;
    if (*guard != kGarbage || std::memcmp(guard, guard + 1, kGuardBytes - 1) != 0) {
      throw DeviceError("block ", text_of(block_.index), " wrote past its dynamic shared memory: shared_bytes is ",
                        grid_.shared_bytes);
    }
    return State::kDone;
  }
  if (count(State::kAtGrid) != 0 && !grid_.cooperative) {
    throw ValueError("cooperative is false, but the kernel syncs the grid: expected cooperative=True");
  }
  if (count(State::kPolling) != 0) {
    return State::kPolling;
  }
  if (count(State::kAtGrid) != std::ssize(threads_)) {
    fail("deadlock");
  }
  return State::kAtGrid;
}

int BlockRunner::count(State state) const {
  return static_cast<int>(std::ranges::count(threads_, state, &Thread::state));
}

int BlockRunner::release(State state) {
  const int released = count(state);
  for (Thread& thread : threads_) {
    thread.state = thread.state == state ? State::kReady : thread.state;
  }
  return released;
}

bool BlockRunner::take_progress() { return std::exchange(block_.has_progressed, false); }

void BlockRunner::fail(std::string_view reason) const {
  static constexpr std::array kPlaces = {"ready",
                                         "waiting for lanes of the warp",
                                         "at a block's sync",
                                         "at __syncthreads",
                                         "at a grid sync",
                                         "polling memory",
                                         "failed",
                                         "exited"};
  std::map<std::pair<State, int>, int> crowds;
  for (const Thread& thread : threads_) {
    ++crowds[{thread.state, thread.state == State::kReady ? 0 : thread.line}];
  }
  std::string places;
  for (const auto& [place, size] : crowds) {
    places.append(places.empty() ? "" : ", ").append(std::to_string(size)).append(" ");
    places.append(kPlaces.at(static_cast<std::size_t>(place.first)));
    places.append(place.second != 0 ? " on line " + std::to_string(place.second) : "");
  }
  throw DeviceError("", reason, ". The threads of block ", text_of(block_.index), ": ", places);
}

}  // namespace nybble::jit
