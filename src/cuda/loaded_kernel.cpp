#include "cuda/loaded_kernel.h"

#include "cuda/driver.h"
#include "jit/shared_library.h"

namespace nybble::cuda {
namespace {

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
constexpr int CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2;
constexpr int CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16;

struct CUlaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct CUlaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  const CUlaunchAttribute* attributes;
  unsigned attribute_count;
};

/// Each of these has had only one version, so its plain name finds it.
#define NYBBLE_LIBRARY_FUNCTIONS(X)                                                                                  \
  X(cuLibraryLoadData, void** library, const void* image, void*, void*, unsigned, void*, void*, unsigned)            \
  X(cuLibraryGetKernel, void** kernel, void* library, const char* name)                                              \
  X(cuKernelGetFunction, void** function, void* kernel)                                                              \
  X(cuKernelSetAttribute, int attribute, int value, void* kernel, int device)                                        \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, void* function, int threads, std::size_t shared_bytes) \
  X(cuDeviceGetAttribute, int* value, int attribute, int device)                                                     \
  X(cuLaunchKernelEx, const CUlaunchConfig* config, void* function, void** arguments, void** extra)

struct LibraryDriver {
#define NYBBLE_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  NYBBLE_LIBRARY_FUNCTIONS(NYBBLE_DECLARE)
  // NOLINTEND(readability-identifier-naming)

  LibraryDriver() {
    jit::SharedLibrary library({"libcuda.so.1"}, "install an NVIDIA driver for CUDA 12.1 or later");
#define NYBBLE_BIND(name, ...) library.bind(name, #name);
    NYBBLE_LIBRARY_FUNCTIONS(NYBBLE_BIND)
  }
};

const LibraryDriver& library_driver() {
  static const LibraryDriver instance;
  return instance;
}

#define NYBBLE_CALL(name, ...) driver().check(library_driver().name(__VA_ARGS__), #name)

}  // namespace

void* load_library(const Queue& /*queue*/, const std::string& image) {
  void* library = nullptr;
  NYBBLE_CALL(cuLibraryLoadData, &library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  return library;
}

LoadedKernel::LoadedKernel(const Queue& queue, void* library, const std::string& symbol) {
  NYBBLE_CU(cuDeviceGet, &device_, queue.context().device.index);
  NYBBLE_CALL(cuLibraryGetKernel, &kernel_, library, symbol.c_str());
  NYBBLE_CALL(cuKernelGetFunction, &function_, kernel_);
}

void LoadedKernel::allow_shared(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > allowed_shared_) {
    if (library_driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(bytes),
                                              kernel_, device_) != 0) {
      throw ValueError("shared_bytes is ", bytes, ", expected no more than this GPU has for a block");
    }
    allowed_shared_ = bytes;
  }
}

std::int64_t LoadedKernel::max_resident_blocks(const Queue& /*queue*/, int threads, std::int64_t shared_bytes) {
  allow_shared(shared_bytes);
  int each = 0;
  int multiprocessors = 0;
  NYBBLE_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor, &each, function_, threads, shared_bytes);
  NYBBLE_CALL(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_);
  return std::int64_t{each} * multiprocessors;
}

void LoadedKernel::launch(const Queue& queue, const jit::Launch& launch, void** arguments) {
  allow_shared(launch.shared_bytes);
  static constexpr CUlaunchAttribute kCooperative{CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {1}};
  const auto narrow = [](std::int64_t size) { return static_cast<unsigned>(size); };
  const CUlaunchConfig config{{narrow(launch.grid.x), narrow(launch.grid.y), narrow(launch.grid.z)},
                              {narrow(launch.block.x), narrow(launch.block.y), narrow(launch.block.z)},
                              narrow(launch.shared_bytes),
                              queue.context().stream,
                              launch.cooperative ? &kCooperative : nullptr,
                              launch.cooperative ? 1U : 0U};
  NYBBLE_CALL(cuLaunchKernelEx, &config, function_, arguments, nullptr);
}

}  // namespace nybble::cuda
