#include "ops/destination.h"

#include "ops/common.h"

namespace nybble {

Destination allocate_destination(const char* op, const Context& ctx, const Shape& shape, DType dtype,
                                 const OutputRequest& request) {
  Destination to{{}, request.dtype.value_or(dtype), shape.count(1), shape[-1], request.quantize};
  check_floating(op, "dtype", to.dtype);
  const Shape matrix{to.rows, to.cols};
  Outputs& outputs = to.outputs;
  if (request.rowwise && request.columnwise) {
    auto pair = allocate_quantized_pair(ctx, matrix, to.dtype, *request.rowwise, *request.columnwise, to.options);
    outputs.rowwise = std::move(pair.rowwise);
    outputs.columnwise = std::move(pair.columnwise);
  } else if (request.rowwise) {
    outputs.rowwise = allocate_quantized(ctx, matrix, to.dtype, *request.rowwise, Axis::kRow, to.options);
  } else if (request.columnwise) {
    outputs.columnwise = allocate_quantized(ctx, matrix, to.dtype, *request.columnwise, Axis::kColumn, to.options);
  }
  if (request.plain) {
    outputs.plain = ctx.empty(shape, to.dtype);
  }
  if (request.row_sum) {
    check_floating(op, "row_sum", *request.row_sum);
    outputs.row_sum = ctx.empty({to.cols}, *request.row_sum);
  }
  return to;
}

bool fill_if_empty(const Context& ctx, const Destination& destination) {
  const bool empty = destination.rows == 0 || destination.cols == 0;
  if (empty) {
    fill_from(ctx, TensorView(nullptr, destination.dtype, {destination.rows, destination.cols}, ctx.device),
              destination);
  }
  return empty;
}

Tensor checked_rows(const char* op, const char* name, const TensorView& x, const Context& ctx) {
  check_values(op, name, x, ctx);
  if (x.shape.rank() == 0) {
    throw ShapeError(op, ": ", name, " is a scalar, expected a shape [..., features]");
  }
  if (x.shape[-1] <= 1 || x.strides[-1] == 1) {
    return flatten_rows(ctx, x);
  }
  Tensor copy = contiguous_copy(ctx, x);
  return {flatten_rows(ctx, copy), std::move(copy.owner)};
}

Tensor checked_rows(const char* op, const char* name, const TensorView& x, const Shape& shape, const Context& ctx) {
  if (x.shape != shape) {
    throw ShapeError(op, ": ", name, " has shape ", x.shape, ", expected ", shape);
  }
  return checked_rows(op, name, x, ctx);
}

}  // namespace nybble
