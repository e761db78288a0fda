// Compiles a user's formula for the CPU target in use.
#pragma once

#include "core/formula.h"
#include "cpu/kernels/formula_loop.h"

namespace nybble::cpu {

/// `accesses` has an entry for each input and each result. Only the first call for them compiles, and can throw.
FormulaLoop* loop_of(const Formula& formula, std::span<const Access> accesses);

/// The loop whose operands are all float32.
FormulaLoop* float32_loop_of(const Formula& formula);

}  // namespace nybble::cpu
