// NVIDIA GPUs from sm_80 on. The driver, NVRTC and cuBLASLt are opened on first use, so nothing here needs them to
// link. To run an operation on a GPU, give it a Context with that device, a stream and an allocator.
#pragma once

#include <string>
#include <vector>

#include "nybble/gemm.h"

namespace nybble::cuda {

/// Device memory from the driver's stream-ordered pool, for programs that have no allocator of their own.
class NYBBLE_API StreamAllocator final : public std::pmr::memory_resource {
 public:
  StreamAllocator(int device, void* stream) : device_(device), stream_(stream) {}

  [[nodiscard]] Context context() { return {{Device::Type::kCuda, device_}, this, 0, stream_}; }

 private:
  void* do_allocate(std::size_t bytes, std::size_t alignment) override;
  void do_deallocate(void* data, std::size_t bytes, std::size_t alignment) override;
  [[nodiscard]] bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  int device_;
  void* stream_;
};

/// Folders to search for NVRTC and cuBLASLt: after copies that the process has loaded, and before the system's.
NYBBLE_API void set_library_folders(std::vector<std::string> folders);

struct LibraryStatus {
  std::string name;
  std::string version;  ///< empty if it is unusable
  std::string detail;   ///< its path, or else what to install
};

struct GpuInfo {
  std::string name;
  int capability;  ///< 90 for sm_90
};

/// Tries to open all three. Never throws DeviceError.
NYBBLE_API std::vector<LibraryStatus> libraries();
/// Empty if there is no driver.
NYBBLE_API std::vector<GpuInfo> gpus();

/// The GPU that holds the memory at `data`. Throws DeviceError if the driver does not know that address.
NYBBLE_API int device_of(const void* data);

/// The route that a layer's product of these two schemes takes on a chip, if cuBLASLt has a kernel for its shape.
NYBBLE_API std::string_view route_name(const Scheme& a, const Scheme& w, int capability,
                                       NarrowCores narrow_cores = NarrowCores::kAuto);

/// How many elements `NarrowCores::kRegroup` has changed on the context's device so far: those more than 2^14 below
/// their line's largest block. Waits for the stream.
NYBBLE_API std::uint64_t inexact_elements(const Context& ctx);

}  // namespace nybble::cuda
