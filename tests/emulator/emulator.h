#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <string>

#include "jit/harness/block.h"

using EmulatedKernel = nybble::harness::Entry;

#define EXPORT extern "C" __attribute__((visibility("default")))

/// Returns false if the threads of a block wait for each other forever, or write outside their shared memory.
bool run_grid(EmulatedKernel* kernel, const void* arguments, unsigned blocks, int threads, int warp,
              unsigned shared_bytes);

/// Of the device whose context is current, or 0 if none is.
int current_capability();

/// Tests read these, and set a few, through `emulator_counter`.
long long& counter(const std::string& name);
void note_stream(void* stream);

inline std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

/// A function of the real library whose path is in the environment variable `library`.
template <class Function>
Function* real(const char* library, const char* name) {
  void* handle = dlopen(setting(library).c_str(), RTLD_NOW | RTLD_LOCAL);
  void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (function == nullptr) {
    std::abort();
  }
  return reinterpret_cast<Function*>(function);
}
