// Products of a few tokens and packed weights, which a decoded copy of the weights would slow down eightfold.
#pragma once

#include <list>

#include "cuda/gemm_solution.h"
#include "cuda/kernels/few_tokens_arguments.h"
#include "cuda/operand.h"

namespace nybble::cuda {

/// Whether one of the two kernels takes operands of these types, if their memory is aligned.
bool takes_few_tokens(GpuKernel kernel, const RouteOperand& a, const RouteOperand& w, Index rows);

/// The same for real operands.
bool takes_few_tokens(GpuKernel kernel, const GemmInput& a, const GemmInput& w);

/// Gathers products, so that a layer's experts go in one launch.
class FewTokensLaunch {
 public:
  FewTokensLaunch(const Queue& queue, const GemmCall& call) : queue_(queue), call_(call) {}

  void add(GpuKernel kernel, const GemmJob& job, const GemmInput& a, const GemmInput& w);
  void flush();

 private:
  struct Product {
    const GemmJob& job;
    Encoded w;
    Matrix tokens;
    Matrix out;
    std::optional<Matrix> bias;
    bool on_tensor_cores;
    std::optional<Encoded> owed;  ///< by the tokens
    std::vector<Tensor> memory;
    Tensor sums;  ///< unless the kernel can finish them
  };

  [[nodiscard]] static bool is_alike(const Product& left, const Product& right);
  template <int kCapacity>
  void launch() const;

  const Queue& queue_;
  const GemmCall& call_;
  std::list<Product> products_;
};

}  // namespace nybble::cuda
