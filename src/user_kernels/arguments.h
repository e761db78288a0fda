// From a launch's arguments to the bytes of a kernel's parameters.
#pragma once

#include "nybble/jit.h"

namespace nybble::jit {

class PackedArguments {
 public:
  /// Throws TypeError or ValueError, naming the kernel and the argument, for one that does not fit its parameter.
  PackedArguments(const std::string& kernel, Device device, std::span<const Parameter> parameters,
                  std::span<const Argument> arguments);

  /// One for each parameter.
  void** pointers() { return pointers_.data(); }

 private:
  struct alignas(64) Slot {
    std::byte bytes[64];
  };

  std::vector<Slot> slots_;
  std::vector<void*> pointers_;
};

}  // namespace nybble::jit
