// Kernels of any shape and signature, as users write them.
#pragma once

#include "cuda/queue.h"
#include "nybble/jit.h"

namespace nybble::cuda {

/// Loads a cubin or PTX for every GPU. It is never unloaded, since a stream or a graph may still refer to it.
void* load_library(const Queue& queue, const std::string& image);

/// One kernel of a library, on the GPU of the queues that it is given.
class LoadedKernel {
 public:
  LoadedKernel(const Queue& queue, void* library, const std::string& symbol);

  void launch(const Queue& queue, const jit::Launch& launch, void** arguments);
  std::int64_t max_resident_blocks(const Queue& queue, int threads, std::int64_t shared_bytes);

 private:
  /// Shared memory past 48 KiB must be asked for.
  void allow_shared(std::int64_t bytes);

  int device_ = 0;
  void* kernel_ = nullptr;
  void* function_ = nullptr;
  std::mutex mutex_;
  std::int64_t allowed_shared_ = 0;
};

}  // namespace nybble::cuda
