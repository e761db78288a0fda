// An operand of a product, and the form in which a route takes it.
#pragma once

#include <vector>

#include "cuda/cublaslt.h"
#include "cuda/kernels/gemm_arguments.h"
#include "cuda/route.h"
#include "cuda/stack.h"
#include "cuda/views.h"

namespace nybble::cuda {

struct GemmInput {
  GemmInput(const GemmCall& call, const JobStack& jobs, bool is_a);

  RouteOperand route;
  Encoded q;     ///< if it is quantized
  Matrix plain;  ///< or else this, in the orientation of its memory
  Index lines = 0;
  Index depth = 0;
  Index count;   ///< of matrices in a batch
  Index stride;  ///< between them
  int terms = 1;
  int parts = 0;  ///< as in SplitConfig

  [[nodiscard]] bool is_quantized() const { return route.scheme != nullptr; }
};

/// Planning this launches nothing, so that cuBLASLt can first be asked whether it has a kernel.
class StagedOperand {
 public:
  /// `takes_line_scales` says whether cuBLASLt is to apply the scales of whole lines or tensors.
  StagedOperand(const GemmInput& x, Route route, bool takes_line_scales);

  /// Converts whatever the route cannot read in place.
  void stage(const Queue& queue);

  /// What `stage` has allocated.
  [[nodiscard]] const std::vector<Tensor>& memory() const { return scratch_; }

  LtProblem::Side side;
  Index depth = 0;  ///< with the padding that the route needs
  const void* values = nullptr;
  const void* scales = nullptr;
  Matrix decoded;  ///< `values`, on a route that decodes
  /// The scales that the product still owes each of this operand's lines.
  std::optional<Encoded> owed;

 private:
  void plan_wide(DType dtype);
  void plan_narrow(bool takes_line_scales);
  void stage_wide(const Queue& queue);
  void stage_narrow(const Queue& queue);
  void* allocate(const Queue& queue, const Shape& shape, DType dtype);

  const GemmInput& x_;
  Route route_;
  Index term_depth_ = 0;
  Encoded target_;
  std::vector<Tensor> scratch_;
};

}  // namespace nybble::cuda
