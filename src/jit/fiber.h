// Stacks to switch between, within one thread.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace nybble::jit {

#ifdef __x86_64__
using Registers = void*;  ///< the stack pointer: the others are on the stack
#else
using Registers = ucontext_t;
#endif

/// Saves the caller in `from`, and returns when something switches back to it.
void switch_registers(Registers& from, const Registers& to);

/// A stack above a guard page.
class Fiber {
 public:
  /// Throws DeviceError if there is no memory.
  Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  /// The next switch to `registers` calls `entry`, which must not return.
  void restart(void (*entry)());

  /// Fibers are slow to make, so the process keeps some.
  static std::unique_ptr<Fiber> borrow();
  static void give_back(std::vector<std::unique_ptr<Fiber>> fibers);

  Registers registers{};

 private:
  std::byte* memory_;
  std::byte* top_;
};

}  // namespace nybble::jit
