// One operation's access to a GPU: its context, its stream, and kernels that compile when first launched.
#pragma once

#include <bit>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>

#include "core/arithmetic.h"
#include "cuda/kernels/arguments.h"
#include "nybble/context.h"

namespace nybble {
struct Formula;
namespace jit {
struct Program;
}
}  // namespace nybble

namespace nybble::cuda {

/// What nybble keeps for each GPU, for the life of the process.
struct Gpu {
  int capability = 0;
  void* context = nullptr;  ///< the primary one, which the CUDA runtime and PyTorch use too
  std::mutex mutex;
  std::unordered_map<std::string, void*> kernels;
  u64* inexact = nullptr;
};

int capability_of(int device);

/// Makes the GPU's context current while it lives, since the calling thread may have none or another.
class Queue {
 public:
  explicit Queue(const Context& ctx);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  /// Does nothing for zero blocks. A `formula` is compiled into the kernel.
  template <class Config>
  void launch(const Config& config, Index blocks, const typename Config::Arguments& arguments, int shared_bytes = 0,
              const Formula* formula = nullptr) const {
    if (blocks > 0) {
      const auto fields = std::bit_cast<std::array<int, sizeof(Config) / sizeof(int)>>(config);
      launch(kernel(Config::kKernel, Config::kType, fields, shared_bytes, formula), blocks, &arguments, shared_bytes);
    }
  }

  /// Launches enough blocks for `threads` threads.
  template <class Config>
  void launch_threads(const Config& config, Index threads, const typename Config::Arguments& arguments) const {
    launch(config, ceil_div(threads, kThreads), arguments);
  }

  /// For generated source: compiles and loads an `extern "C"` kernel. The caller keeps it, for this GPU alone.
  [[nodiscard]] void* load(const jit::Program& program, const std::string& symbol, int shared_bytes = 0) const;
  /// Launches blocks of `kThreads` threads of a loaded kernel that takes one argument.
  void launch(void* kernel, Index blocks, const void* arguments, int shared_bytes) const;
  /// What NVRTC should compile for. Throws DeviceError if the driver could not load that.
  [[nodiscard]] std::string architecture() const;

  void zero(const TensorView& x) const;
  /// Throws ValueError if a CUDA graph is being captured. For work that a replay would get wrong.
  void refuse_capture(std::string_view what) const;
  /// Waits for the stream. Never part of a training step.
  void read_back(void* host, const void* device, std::size_t bytes) const;
  /// The device's count of elements that regrouping has changed.
  [[nodiscard]] u64* inexact_counter() const;

  [[nodiscard]] const Context& context() const { return ctx_; }
  [[nodiscard]] int capability() const { return gpu_.capability; }

 private:
  [[nodiscard]] void* kernel(const char* name, const char* type, std::span<const int> fields, int shared_bytes,
                             const Formula* formula) const;

  const Context& ctx_;
  Gpu& gpu_;
};

}  // namespace nybble::cuda
