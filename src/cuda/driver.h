// The part of the CUDA driver that nybble uses, declared here so that building needs no CUDA.
#pragma once

#include <cstddef>
#include <string>

namespace nybble::cuda {

// NOLINTBEGIN(readability-identifier-naming): these are CUDA's names.
enum DriverConstant : int {  // NOLINT(performance-enum-size)
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
};

/// Signatures are those of CUDA 12.0, which is the version that is asked for. Device pointers have a pointer's width.
#define NYBBLE_DRIVER_FUNCTIONS(X)                                                                           \
  X(cuInit, unsigned flags)                                                                                  \
  X(cuDriverGetVersion, int* version)                                                                        \
  X(cuGetErrorString, int status, const char** text)                                                         \
  X(cuDeviceGetCount, int* count)                                                                            \
  X(cuDeviceGet, int* device, int ordinal)                                                                   \
  X(cuDeviceGetName, char* name, int length, int device)                                                     \
  X(cuDeviceGetAttribute, int* value, int attribute, int device)                                             \
  X(cuDevicePrimaryCtxRetain, void** context, int device)                                                    \
  X(cuCtxPushCurrent, void* context)                                                                         \
  X(cuCtxPopCurrent, void** context)                                                                         \
  X(cuModuleLoadData, void** module, const void* image)                                                      \
  X(cuModuleGetFunction, void** function, void* module, const char* name)                                    \
  X(cuFuncSetAttribute, void* function, int attribute, int value)                                            \
  X(cuLaunchKernel, void* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,     \
    unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments, void** extra) \
  X(cuMemAlloc, void** data, std::size_t bytes)                                                              \
  X(cuMemAllocAsync, void** data, std::size_t bytes, void* stream)                                           \
  X(cuMemFreeAsync, void* data, void* stream)                                                                \
  X(cuMemsetD8Async, void* data, unsigned char value, std::size_t bytes, void* stream)                       \
  X(cuMemcpyHtoDAsync, void* to, const void* from, std::size_t bytes, void* stream)                          \
  X(cuMemcpyDtoHAsync, void* to, const void* from, std::size_t bytes, void* stream)                          \
  X(cuStreamSynchronize, void* stream)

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
