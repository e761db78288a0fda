#include "ops/common.h"

#include "core/matrix.h"

namespace nybble {

void check_device(const char* op, const char* name, Device device, const Context& ctx) {
  if (device != ctx.device) {
    throw ValueError(op, ": ", name, " is on device ", device, ", expected ", ctx.device);
  }
}

void check_floating(const char* op, const char* name, DType dtype) {
  if (dtype == DType::kUInt8) {
    throw TypeError(op, ": ", name, " is ", dtype, ", expected float32, bfloat16 or float16");
  }
}

void check_values(const char* op, const char* name, const TensorView& x, const Context& ctx) {
  check_floating(op, name, x.dtype);
  check_device(op, name, x.device, ctx);
}

void check_quantized(const char* op, const char* name, const QuantizedTensor& q, const Context& ctx) {
  check_device(op, name, q.device(), ctx);
  if (q.layout != Layout::kPlain) {
    throw ValueError(op, ": ", name, " is packed for products, expected the plain layout");
  }
}

void check_state(const char* op, const char* name, const TensorView& x, std::int64_t count, const Context& ctx) {
  check_device(op, name, x.device, ctx);
  if (x.dtype != DType::kFloat32) {
    throw TypeError(op, ": ", name, " is ", x.dtype, ", expected float32");
  }
  if (x.count() != count || !x.is_contiguous()) {
    throw ShapeError(op, ": ", name, " has shape ", x.shape, " and strides ", x.strides, ", expected ", count,
                     " contiguous values");
  }
}

Tensor contiguous_copy(const Context& ctx, const TensorView& x) {
  Tensor out = ctx.empty(x.shape, x.dtype);
  backend::copy(ctx, x, out);
  return out;
}

Tensor with_mergeable_rows(const Context& ctx, const TensorView& x) {
  return merge_rows(x) ? Tensor{x, nullptr} : contiguous_copy(ctx, x);
}

Tensor flatten_rows(const Context& ctx, const TensorView& x) {
  Tensor flat = with_mergeable_rows(ctx, x);
  const Matrix matrix = matrix_of(flat);
  flat.shape = {matrix.rows, matrix.cols};
  flat.strides = {matrix.row_stride, matrix.col_stride};
  return flat;
}

}  // namespace nybble
