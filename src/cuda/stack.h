// Jobs that differ only by evenly spaced addresses, and so can run as one strided batch.
#pragma once

#include "core/gemm_call.h"

namespace nybble::cuda {

struct JobStack {
  /// All the jobs, if they are such a batch of plain operands, or else just the first.
  explicit JobStack(std::span<const GemmJob> jobs);

  const GemmJob& first;
  Index count = 1;
  Index a = 0;  ///< strides, in elements
  Index w = 0;
  Index out = 0;
  Index c = 0;
  Index bias = 0;
  Index aux = 0;
};

}  // namespace nybble::cuda
