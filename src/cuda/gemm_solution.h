// A GPU's solutions: cuBLASLt, with an algorithm or the heuristic's, or one of our own kernels.
#pragma once

#include "core/solution.h"
#include "cuda/cublaslt.h"

namespace nybble::cuda {

enum class GpuKernel : std::uint8_t {
  kCublasLt,
  kScaled,     ///< see Route::kScaledBFloat16
  kFragments,  ///< packed weights and up to 64 bfloat16 tokens, on tensor cores
  kLanes,      ///< packed weights and up to 8 tokens of any type
};

struct GpuSolution {
  GpuKernel kernel = GpuKernel::kCublasLt;
  std::optional<LtAlgorithm> algorithm;

  /// Throws ValueError if there is no such solution, or if its algorithm is another cuBLASLt's.
  static GpuSolution of(const Solution& solution);
  [[nodiscard]] Solution solution() const;
};

}  // namespace nybble::cuda
