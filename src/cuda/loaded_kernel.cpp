#include "cuda/loaded_kernel.h"

#include "cuda/driver.h"

namespace nybble::cuda {

void* load_library(const Queue& /*queue*/, const std::string& image) {
  void* library = nullptr;
  NYBBLE_CU(cuLibraryLoadData, &library, image.c_str(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  return library;
}

LoadedKernel::LoadedKernel(const Queue& queue, void* library, const std::string& symbol) {
  NYBBLE_CU(cuDeviceGet, &device_, queue.context().device.index);
  NYBBLE_CU(cuLibraryGetKernel, &kernel_, library, symbol.c_str());
  NYBBLE_CU(cuKernelGetFunction, &function_, kernel_);
}

void LoadedKernel::allow_shared(std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (bytes > allowed_shared_) {
    if (driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, static_cast<int>(bytes), kernel_,
                                      device_) != 0) {
      throw ValueError("shared_bytes is ", bytes, ", expected no more than this GPU has for a block");
    }
    allowed_shared_ = bytes;
  }
}

std::int64_t LoadedKernel::max_resident_blocks(const Queue& /*queue*/, int threads, std::int64_t shared_bytes) {
  allow_shared(shared_bytes);
  int each = 0;
  int multiprocessors = 0;
  NYBBLE_CU(cuOccupancyMaxActiveBlocksPerMultiprocessor, &each, function_, threads, shared_bytes);
  NYBBLE_CU(cuDeviceGetAttribute, &multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device_);
  return std::int64_t{each} * multiprocessors;
}

void LoadedKernel::launch(const Queue& queue, const jit::Launch& launch, void** arguments) {
  allow_shared(launch.shared_bytes);
  static constexpr LaunchAttribute kCooperative{CU_LAUNCH_ATTRIBUTE_COOPERATIVE, {1}};
  const auto narrow = [](std::int64_t size) { return static_cast<unsigned>(size); };
  const LaunchConfig config{{narrow(launch.grid.x), narrow(launch.grid.y), narrow(launch.grid.z)},
                            {narrow(launch.block.x), narrow(launch.block.y), narrow(launch.block.z)},
                            narrow(launch.shared_bytes),
                            queue.context().stream,
                            launch.cooperative ? &kCooperative : nullptr,
                            launch.cooperative ? 1U : 0U};
  NYBBLE_CU(cuLaunchKernelEx, &config, function_, arguments, nullptr);
}

}  // namespace nybble::cuda
