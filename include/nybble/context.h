#pragma once

#include <memory_resource>

#include "nybble/tensor.h"

namespace nybble {

/// Where an operation runs and where its results and scratch come from. `Context{}` is the CPU with its defaults.
struct NYBBLE_API Context {
  Device device;
  /// Must outlive every tensor that it gave. On the CPU, null means `default_allocator()`. On a GPU it must give
  /// device memory, and reuse it only in the order of `stream`.
  std::pmr::memory_resource* allocator = nullptr;
  /// The most threads to use; 0 leaves it to OpenMP, and so to `torch.set_num_threads`. It never changes a result.
  int threads = 0;
  /// The `cudaStream_t` on which a GPU's work is queued. Null is the legacy default stream.
  void* stream = nullptr;

  /// An uninitialised row-major tensor, aligned to 64 bytes.
  [[nodiscard]] Tensor empty(const Shape& shape, DType dtype) const;
};

/// Host memory on huge pages. It keeps freed blocks, because the page faults of a fresh block cost several times more
/// than filling it: 256 MiB of them or, for work that repeats, up to the most that was ever in use.
NYBBLE_API std::pmr::memory_resource* default_allocator();

}  // namespace nybble
