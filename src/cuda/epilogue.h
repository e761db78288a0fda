// What follows the sums of a product: in cuBLASLt where it can do all of it, and else in a kernel of ours.
#pragma once

#include "cuda/queue.h"
#include "cuda/stack.h"
#include "cuda/views.h"

namespace nybble::cuda {

struct Epilogue {
  const GemmCall& call;
  const JobStack& jobs;
  std::optional<Encoded> a;  ///< the scales that are still owed
  std::optional<Encoded> w;

  [[nodiscard]] bool fits_cublaslt() const;
  /// The product of alpha and two tensor-wide scales, and beta, for cuBLASLt to read.
  [[nodiscard]] Tensor scalars(const Queue& queue) const;
  /// `sums` is float32 [jobs, rows, columns], where the last two may be padded. It gets overwritten.
  void apply(const Queue& queue, const TensorView& sums) const;
};

}  // namespace nybble::cuda
