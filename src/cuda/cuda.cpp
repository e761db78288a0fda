#include "nybble/cuda.h"

#include "cuda/cublaslt.h"
#include "cuda/driver.h"
#include "cuda/route.h"
#include "jit/nvrtc.h"
#include "jit/shared_library.h"

namespace nybble::cuda {
namespace {

template <class Open>
LibraryStatus status_of(const char* name, Open open) {
  try {
    const auto [major, minor, path] = open();
    return {name, std::to_string(major) + "." + std::to_string(minor), path};
  } catch (const DeviceError& error) {
    return {name, "", error.what()};
  }
}

}  // namespace

void* StreamAllocator::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  const Context ctx = context();
  const Queue queue(ctx);
  void* data = nullptr;
  NYBBLE_CU(cuMemAllocAsync, &data, bytes, stream_);
  return data;
}

void StreamAllocator::do_deallocate(void* data, std::size_t /*bytes*/, std::size_t /*alignment*/) {
  try {
    const Context ctx = context();
    const Queue queue(ctx);
    NYBBLE_CU(cuMemFreeAsync, data, stream_);
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // A destructor is calling, and the next launch reports the failure.
  }
}

void set_library_folders(std::vector<std::string> folders) { jit::set_library_folders(std::move(folders)); }

std::vector<LibraryStatus> libraries() {
  return {
      status_of("driver",
                [] { return std::tuple(driver().version / 1000, driver().version % 1000 / 10, driver().path); }),
      status_of("NVRTC", jit::nvrtc_version),
      status_of("cuBLASLt",
                [] { return std::tuple(cublaslt_version() / 10000, cublaslt_version() / 100 % 100, cublaslt_path()); }),
  };
}

std::vector<GpuInfo> gpus() {
  int count = 0;
  try {
    NYBBLE_CU(cuDeviceGetCount, &count);
  } catch (const DeviceError&) {
    return {};
  }
  std::vector<GpuInfo> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    std::array<char, 256> name{};
    NYBBLE_CU(cuDeviceGet, &device, ordinal);
    NYBBLE_CU(cuDeviceGetName, name.data(), static_cast<int>(name.size()), device);
    found.push_back({name.data(), capability_of(ordinal)});
  }
  return found;
}

int device_of(const void* data) {
  int ordinal = 0;
  NYBBLE_CU(cuPointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, data);
  return ordinal;
}

std::string_view route_name(const Scheme& a, const Scheme& w, int capability, NarrowCores narrow_cores) {
  Platform platform{capability, SIZE_MAX};
  try {
    platform.cublas_version = cublaslt_version();
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): then say what a current one would do
  }
  return name_of(choose_route({&a}, {&w}, platform, narrow_cores));
}

std::uint64_t inexact_elements(const Context& ctx) {
  if (ctx.device.type != Device::Type::kCuda) {
    return 0;
  }
  const Queue queue(ctx);
  std::uint64_t count = 0;
  queue.read_back(&count, queue.inexact_counter(), sizeof(count));
  return count;
}

}  // namespace nybble::cuda
