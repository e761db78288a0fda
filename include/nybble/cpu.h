// The instruction set that CPU kernels run on.
#pragma once

#include <string_view>
#include <vector>

#include "nybble/error.h"

namespace nybble::cpu {

/// Those of "avx512_bf16", "avx512", "avx2", "neon" and "portable" that this processor can run, best first.
NYBBLE_API std::vector<std::string_view> targets();

/// The one in use: the best, unless `set_target` or the environment variable NYBBLE_CPU_TARGET names another.
NYBBLE_API std::string_view target();

/// For tests and benchmarks. It holds for the whole process, so call it while no operation runs.
NYBBLE_API void set_target(std::string_view name);

/// The number of threads that a default Context uses on the calling thread.
NYBBLE_API int default_threads();

}  // namespace nybble::cpu
