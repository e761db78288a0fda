// What the source of an `ElementwiseFunction` includes, and the one function that it defines.
#pragma once

#include "nybble/numerics/elementary.h"

#if defined(__CUDACC__) || defined(__HIP__) || defined(__OPTIMIZE__)
#define NYBBLE_FORMULA NYBBLE_ELEMENTARY
#else
#define NYBBLE_FORMULA inline  // a frame of its own in the debugger
#endif

namespace nybble::formula {

/// A function's arguments, and a gradient.
inline constexpr int kMaxInputs = 9;

/// Computes the results of one element. Kernels inline it.
NYBBLE_FORMULA void evaluate(const float* inputs, float* results);

}  // namespace nybble::formula
