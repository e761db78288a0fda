#include "cuda/driver.h"

#include <cstdint>

#include "jit/shared_library.h"

namespace nybble::cuda {

Driver::Driver() {
  constexpr const char* kAdvice = "install an NVIDIA driver for CUDA 12.1 or later (version 530 or later)";
  jit::SharedLibrary library({"libcuda.so.1"}, kAdvice);
  // Looking a name up directly could give an older function of that name, with other arguments.
  int (*get_address)(const char* name, void** function, int version, std::uint64_t flags, int* status) = nullptr;
  library.bind(get_address, "cuGetProcAddress_v2");
  path = library.path();
#define NYBBLE_BIND(name, ...)                                                                                      \
  if (get_address(#name, reinterpret_cast<void**>(&(name)), kOldestDriver, 0, nullptr) != 0 || (name) == nullptr) { \
    throw DeviceError("the driver at ", path, " lacks " #name ": ", kAdvice);                                       \
  }
  NYBBLE_DRIVER_FUNCTIONS(NYBBLE_BIND)
#undef NYBBLE_BIND
  check(cuDriverGetVersion(&version), "cuDriverGetVersion");
  if (version < kOldestDriver) {
    throw DeviceError("the driver is for CUDA ", version / 1000, ".", version % 1000 / 10, ": ", kAdvice);
  }
  check(cuInit(0), "cuInit");
}

void Driver::check(int status, const char* what) const {
  if (status != 0) {
    const char* text = nullptr;
    cuGetErrorString(status, &text);
    throw DeviceError(what, " failed with CUDA error ", status, ": ", text != nullptr ? text : "unknown");
  }
}

const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace nybble::cuda
