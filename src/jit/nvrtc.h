// CUDA C++ to machine code, at run time.
#pragma once

#include <span>
#include <string>

namespace nybble::jit {

struct Header {
  const char* name;
  const char* text;
};

/// numerics/ and cuda/kernels/, which the build puts into the library.
struct EmbeddedHeaders {
  std::span<const Header> headers;
  const char* digest;
};
extern const EmbeddedHeaders kEmbeddedHeaders;

struct NvrtcVersion {
  int major;
  int minor;
  std::string path;
};

/// Both throw DeviceError if NVRTC is missing.
const NvrtcVersion& nvrtc_version();

/// A cubin for the compute capability (90 for sm_90), or PTX if that is newer than NVRTC. It comes from the disk cache
/// if it can. Floating-point operations keep their order and rounding.
std::string compile(const std::string& source, int capability);

}  // namespace nybble::jit
