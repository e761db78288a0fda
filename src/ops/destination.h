// Checking requests for quantized and fused outputs, and allocating them.
#pragma once

#include "core/destination.h"

namespace nybble {

QuantizedTensor allocate_quantized(const Context& ctx, const Shape& shape, DType dtype, const Scheme& scheme, Axis axis,
                                   const QuantizeOptions& options);

/// The two share their memory where that gives the same codes.
QuantizedPair allocate_quantized_pair(const Context& ctx, const Shape& shape, DType dtype, const Scheme& rowwise,
                                      const Scheme& columnwise, const QuantizeOptions& options);

/// For a result of `shape`, which has a dimension or more. `dtype` applies unless the request has its own.
Destination allocate_destination(const char* op, const Context& ctx, const Shape& shape, DType dtype,
                                 const OutputRequest& request);

/// Fills the destination if it has no elements, which no kernel then needs to handle, and says whether it did.
bool fill_if_empty(const Context& ctx, const Destination& destination);

/// `x` as a matrix with contiguous columns, after checking that it holds values of a dimension or more.
Tensor checked_rows(const char* op, const char* name, const TensorView& x, const Context& ctx);

/// The same for a tensor that must have `shape`.
Tensor checked_rows(const char* op, const char* name, const TensorView& x, const Shape& shape, const Context& ctx);

}  // namespace nybble
