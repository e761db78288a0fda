// Joins pieces of code for a GPU, with nvJitLink.
#pragma once

#include "jit/program.h"

namespace nybble::jit {

struct Linked {
  std::string cubin;
  std::string ptx;  ///< only under the option -ptx
  std::string log;
};

/// Each input is PTX, a cubin, LTO-IR, a fatbin, an object or an archive. The result comes from the disk cache if it
/// can. Throws CompileError, or DeviceError if nvJitLink is missing.
Linked link_for_gpu(const std::vector<NamedText>& inputs, const std::vector<std::string>& options);

}  // namespace nybble::jit
