// The part of the CUDA driver that nybble uses, declared here so that building needs no CUDA.
#pragma once

#include <cstddef>
#include <string>

namespace nybble::cuda {

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
enum DriverConstant : int {  // NOLINT(performance-enum-size)
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED = 132,
  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  CU_EVENT_DISABLE_TIMING = 0x2,
  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 0x1,
  CU_LAUNCH_ATTRIBUTE_COOPERATIVE = 2,
  CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 0x3,
  CU_MEM_ALLOCATION_TYPE_PINNED = 0x1,
  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 0x1,
  CU_MEM_LOCATION_TYPE_DEVICE = 0x1,
  CU_MULTICAST_GRANULARITY_MINIMUM = 0x0,
  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  CU_STREAM_CAPTURE_STATUS_NONE = 0,
};

using MemoryHandle = unsigned long long;  ///< CUmemGenericAllocationHandle

/// CUipcMemHandle
struct IpcHandle {
  char bytes[64];
};

/// CUmemLocation
struct MemoryLocation {
  int type;
  int device;
};

/// CUmemAllocationProp
struct MemoryProperties {
  int type;
  int handle_types;
  MemoryLocation location;
  void* unused[2];
};

/// CUmemAccessDesc
struct MemoryAccess {
  MemoryLocation location;
  int flags;
};

/// CUmulticastObjectProp
struct MulticastProperties {
  unsigned devices;
  std::size_t bytes;
  unsigned long long handle_types;
  unsigned long long flags;
};

/// CUlaunchAttribute
struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

/// CUlaunchConfig
struct LaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

/// The first with kernel arguments of more than 4 KiB.
inline constexpr int kOldestDriver = 12010;

/// Signatures are those of `kOldestDriver`, which is the version that is asked for. Device pointers have a pointer's
/// width.
#define NYBBLE_DRIVER_FUNCTIONS(X)                                                                                   \
  X(cuInit, unsigned flags)                                                                                          \
  X(cuDriverGetVersion, int* version)                                                                                \
  X(cuGetErrorString, int status, const char** text)                                                                 \
  X(cuDeviceGetCount, int* count)                                                                                    \
  X(cuDeviceGet, int* device, int ordinal)                                                                           \
  X(cuDeviceGetName, char* name, int length, int device)                                                             \
  X(cuDeviceGetAttribute, int* value, int attribute, int device)                                                     \
  X(cuDevicePrimaryCtxRetain, void** context, int device)                                                            \
  X(cuCtxPushCurrent, void* context)                                                                                 \
  X(cuCtxPopCurrent, void** context)                                                                                 \
  X(cuModuleLoadData, void** module, const void* image)                                                              \
  X(cuModuleGetFunction, void** function, void* module, const char* name)                                            \
  X(cuFuncSetAttribute, void* function, int attribute, int value)                                                    \
  X(cuLaunchKernel, void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,             \
    unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** extra)         \
  X(cuLibraryLoadData, void** library, const void* image, void*, void*, unsigned, void*, void*, unsigned)            \
  X(cuLibraryGetKernel, void** kernel, void* library, const char* name)                                              \
  X(cuKernelGetFunction, void** function, void* kernel)                                                              \
  X(cuKernelSetAttribute, int attribute, int value, void* kernel, int device)                                        \
  X(cuOccupancyMaxActiveBlocksPerMultiprocessor, int* blocks, void* function, int threads, std::size_t shared_bytes) \
  X(cuLaunchKernelEx, const LaunchConfig* config, void* function, void** arguments, void** extra)                    \
  X(cuPointerGetAttribute, void* value, int attribute, const void* data)                                             \
  X(cuMemAlloc, void** data, std::size_t bytes)                                                                      \
  X(cuMemAllocAsync, void** data, std::size_t bytes, void* stream)                                                   \
  X(cuMemFreeAsync, void* data, void* stream)                                                                        \
  X(cuMemsetD8Async, void* data, unsigned char value, std::size_t bytes, void* stream)                               \
  X(cuMemcpyHtoDAsync, void* to, const void* from, std::size_t bytes, void* stream)                                  \
  X(cuMemcpyDtoHAsync, void* to, const void* from, std::size_t bytes, void* stream)                                  \
  X(cuMemcpyDtoDAsync, void* to, const void* from, std::size_t bytes, void* stream)                                  \
  X(cuStreamSynchronize, void* stream)                                                                               \
  X(cuStreamIsCapturing, void* stream, int* status)                                                                  \
  X(cuStreamWaitEvent, void* stream, void* event, unsigned flags)                                                    \
  X(cuEventCreate, void** event, unsigned flags)                                                                     \
  X(cuEventRecord, void* event, void* stream)                                                                        \
  X(cuIpcGetMemHandle, IpcHandle* handle, void* data)                                                                \
  X(cuIpcOpenMemHandle, void** data, IpcHandle handle, unsigned flags)                                               \
  X(cuMemCreate, MemoryHandle* memory, std::size_t bytes, const MemoryProperties* properties,                        \
    unsigned long long flags)                                                                                        \
  X(cuMemAddressReserve, void** address, std::size_t bytes, std::size_t alignment, void* hint,                       \
    unsigned long long flags)                                                                                        \
  X(cuMemMap, void* address, std::size_t bytes, std::size_t offset, MemoryHandle memory, unsigned long long flags)   \
  X(cuMemSetAccess, void* address, std::size_t bytes, const MemoryAccess* accesses, std::size_t count)               \
  X(cuMemExportToShareableHandle, void* shareable, MemoryHandle memory, int type, unsigned long long flags)          \
  X(cuMemImportFromShareableHandle, MemoryHandle* memory, void* shareable, int type)                                 \
  X(cuMulticastGetGranularity, std::size_t* granularity, const MulticastProperties* properties, int option)          \
  X(cuMulticastCreate, MemoryHandle* group, const MulticastProperties* properties)                                   \
  X(cuMulticastAddDevice, MemoryHandle group, int device)                                                            \
  X(cuMulticastBindMem, MemoryHandle group, std::size_t group_offset, MemoryHandle memory, std::size_t offset,       \
    std::size_t bytes, unsigned long long flags)

struct Driver {
#define NYBBLE_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  NYBBLE_DRIVER_FUNCTIONS(NYBBLE_DECLARE)
#undef NYBBLE_DECLARE
  // NOLINTEND(readability-identifier-naming)

  int version = 0;  ///< 12080 for 12.8
  std::string path;

  Driver();
  /// Throws DeviceError unless `status` is success.
  void check(int status, const char* what) const;
};

/// Opens the driver on first use. Throws DeviceError, saying what to install, if that fails.
const Driver& driver();

#define NYBBLE_CU(name, ...) ::nybble::cuda::driver().check(::nybble::cuda::driver().name(__VA_ARGS__), #name)

}  // namespace nybble::cuda
