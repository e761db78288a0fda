#pragma once

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <string>

#include "addresses.h"
#include "jit/harness/block.h"

using EmulatedKernel = nybble::harness::Entry;

#define EXPORT extern "C" __attribute__((visibility("default")))

/// Returns false if the threads of a block wait for each other forever, or write outside their shared memory.
bool run_grid(EmulatedKernel* kernel, const void* arguments, unsigned blocks, int threads, int warp,
              unsigned shared_bytes);

/// The driver's functions by name, in three parts.
using Functions = std::map<std::string, void*>;
const Functions& sharing_functions();
const Functions& library_functions();

template <class Lambda>
void* address(Lambda function) {
  return reinterpret_cast<void*>(+function);
}

/// The device's address of garbage that `cuIpcGetMemHandle` can export.
void* allocate_shareable(std::size_t bytes);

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
