// CUDA C++ to machine code, at run time.
#pragma once

#include <cstdint>

#include "jit/program.h"

namespace nybble::jit {

struct NvrtcVersion {
  int major;
  int minor;
  std::string path;
};

enum class Linkage : std::uint8_t { kWhole, kRelocatable, kLto };

struct GpuTarget {
  std::string architecture;               ///< such as "sm_90a", or "compute_90" for PTX alone
  std::vector<std::string> names;         ///< kernels to instantiate, as C++ expressions
  std::vector<std::string> toolkit_dirs;  ///< searched last
  Linkage linkage = Linkage::kWhole;
  bool keep_ptx = false;
};

struct GpuCode {
  std::string image;  ///< a cubin, or PTX or LTO-IR if the target asks for that
  std::string ptx;
  std::string log;
  std::vector<std::string> symbols;  ///< of the target's `names`
};

/// All of these throw DeviceError if NVRTC is missing.
const NvrtcVersion& nvrtc_version();

/// "sm_90a" for 90, or a virtual architecture if the chip is newer than NVRTC.
std::string architecture_of(int capability);

/// From the disk cache if it can. Floating-point operations keep their order and rounding. Throws CompileError.
GpuCode compile_for_gpu(const Program& program, const GpuTarget& target);

}  // namespace nybble::jit
