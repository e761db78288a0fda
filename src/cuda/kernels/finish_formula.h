// The epilogue of a product, with a user's formula for its activation.
#pragma once

#include "cuda/kernels/finish.h"
#include "nybble/numerics/formula.h"

namespace nybble::cuda {

/// In the backward pass, the formula takes the saved value and the gradient.
template <bool kBackward>
struct FormulaActivation {
  static NYBBLE_DEVICE float apply(float z, float saved) {
    const float inputs[] = {kBackward ? saved : z, z};
    formula::evaluate(inputs, &z);
    return z;
  }
};

template <FinishFormulaConfig kConfig>
NYBBLE_DEVICE void finish_formula(const FinishConfig::Arguments& arguments) {
  constexpr FinishConfig kFinish = kConfig.finish;
  finish<kFinish, FormulaActivation<kFinish.backward != 0>>(arguments);
}

}  // namespace nybble::cuda
