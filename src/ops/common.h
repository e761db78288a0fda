// The checks and preparations that operations share.
#pragma once

#include "core/backend.h"

namespace nybble {

void check_device(const char* op, const char* name, Device device, const Context& ctx);
void check_floating(const char* op, const char* name, DType dtype);

/// An input of floating-point values on the context's device.
void check_values(const char* op, const char* name, const TensorView& x, const Context& ctx);
void check_quantized(const char* op, const char* name, const QuantizedTensor& q, const Context& ctx);

/// `count` contiguous float32 values.
void check_state(const char* op, const char* name, const TensorView& x, std::int64_t count, const Context& ctx);

Tensor contiguous_copy(const Context& ctx, const TensorView& x);

/// `x` itself if its leading dimensions merge into rows, and else a copy.
Tensor with_mergeable_rows(const Context& ctx, const TensorView& x);

/// `x` as a matrix with one row for each index of its leading dimensions.
Tensor flatten_rows(const Context& ctx, const TensorView& x);

}  // namespace nybble
