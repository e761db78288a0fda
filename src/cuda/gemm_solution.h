// A GPU's solutions: "cublaslt", with an algorithm or the heuristic's, and "scaled", which is our own kernel.
#pragma once

#include "core/solution.h"
#include "cuda/cublaslt.h"

namespace nybble::cuda {

struct GpuSolution {
  bool is_scaled = false;
  std::optional<LtAlgorithm> algorithm;

  /// Throws ValueError if there is no such solution, or if its algorithm is another cuBLASLt's.
  static GpuSolution of(const Solution& solution);
  [[nodiscard]] Solution solution() const;
};

}  // namespace nybble::cuda
