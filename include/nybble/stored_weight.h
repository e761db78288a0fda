// A weight that is kept only as its row-wise copy, in the plain layout, which means the same on every device.
#pragma once

#include "nybble/quantized_tensor.h"

namespace nybble {

/// Quantizes `x` into the memory of `out`, which has its shape and the plain layout. Throws ValueError for a scheme
/// with stochastic rounding.
NYBBLE_API void quantize_into(const Context& ctx, const TensorView& x, const QuantizedTensor& out);

/// The copy of the matrix `stored` that a layer's products read: under `scheme`, along `axis`, in `gemm_layout(ctx)`.
/// It keeps the codes, and on a CPU their memory, if `scheme` is their own and their blocks run along `axis`, as square
/// ones always do. Any other copy is quantized from the values that they stand for.
NYBBLE_API QuantizedTensor gemm_copy(const Context& ctx, const QuantizedTensor& stored, const Scheme& scheme,
                                     Axis axis);

}  // namespace nybble
