// Runs a grid on one host thread, with a fiber for each thread of a block.
#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "emulator.h"

// Saves the x86-64 callee-saved registers and the stack pointer, and resumes another stack. swapcontext would also
// make a system call, which is ten times slower.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace {

enum class State : std::uint8_t { kReady, kAtWarp, kAtBlock, kDone };

struct Fiber {
  static constexpr std::size_t kStackWords = 8192;
  alignas(16) std::array<void*, kStackWords> stack;
  void* saved;
  State state;
};

std::array<Fiber, 1024> fibers;
EmulatedBlock block;
void* scheduler;
EmulatedKernel* running_kernel;
const void* running_arguments;

template <State kState>
void wait() {
  Fiber& fiber = fibers[block.thread];
  fiber.state = kState;
  switch_stack(&fiber.saved, scheduler);
}

void enter() {
  running_kernel(&block, running_arguments);
  wait<State::kDone>();
}

bool release(std::span<Fiber> group, State waiting) {
  bool any = false;
  for (Fiber& fiber : group) {
    any = any || fiber.state == waiting;
    fiber.state = fiber.state == waiting ? State::kReady : fiber.state;
  }
  return any;
}

/// Until every lane has finished or waits for the block.
bool run_warp(int first, int warp, bool backwards) {
  const std::span lanes(&fibers[first], warp);
  while (true) {
    for (int i = 0; i < warp; ++i) {
      block.thread = first + (backwards ? warp - 1 - i : i);
      if (fibers[block.thread].state == State::kReady) {
        switch_stack(&scheduler, fibers[block.thread].saved);
      }
    }
    if (!release(lanes, State::kAtWarp)) {
      return true;
    }
    if (std::ranges::any_of(lanes, [](const Fiber& fiber) { return fiber.state != State::kReady; })) {
      return false;  // a shuffle that some lanes never reach
    }
  }
}

bool run_block(int threads, int warp, bool backwards) {
  const std::span all(fibers.data(), threads);
  for (Fiber& fiber : all) {
    fiber.stack[Fiber::kStackWords - 2] = reinterpret_cast<void*>(enter);  // where `ret` goes, above six registers
    fiber.saved = static_cast<void*>(&fiber.stack[Fiber::kStackWords - 8]);
    fiber.state = State::kReady;
  }
  std::ranges::fill(block.turn, 0);
  do {
    for (int first = 0; first < threads; first += warp) {
      if (!run_warp(backwards ? threads - warp - first : first, warp, backwards)) {
        return false;
      }
    }
  } while (release(all, State::kAtBlock));
  return true;
}

}  // namespace

bool run_grid(EmulatedKernel* kernel, const void* arguments, unsigned blocks, int threads, int warp,
              unsigned shared_bytes) {
  constexpr unsigned char kGarbage = 0xFF;
  constexpr std::size_t kGuard = 4096;
  std::vector<unsigned char> shared(shared_bytes + kGuard, kGarbage);
  static bool backwards = false;
  running_kernel = kernel;
  running_arguments = arguments;
  block.shared = shared.data();
  block.sync_block = wait<State::kAtBlock>;
  block.sync_warp = wait<State::kAtWarp>;
  for (block.index = 0; block.index < blocks; ++block.index) {
    std::fill_n(shared.begin(), shared_bytes, kGarbage);
    backwards = !backwards;
    if (!run_block(threads, warp, backwards)) {
      return false;
    }
  }
  return std::count(shared.end() - kGuard, shared.end(), kGarbage) == kGuard;
}
