#include "nybble/gemm.h"

#include "ops/common.h"

namespace nybble {
namespace {

void check_operand(const char* name, const Operand& x, const Context& ctx) {
  if (x.quantized() != nullptr) {
    check_device("linear", name, x.device(), ctx);
    if (x.quantized()->layout != Layout::kPlain && x.quantized()->layout != gemm_layout(ctx)) {
      throw ValueError("linear: ", name, " is packed for another kind of device");
    }
  } else {
    check_values("linear", name, x.plain(), ctx);
  }
}

void check_shapes(const Shape& a, const Shape& w, const GemmOptions& options) {
  if (a.rank() < 1) {
    throw ShapeError("linear: a has shape ", a, ", expected at least 1 dimension");
  }
  if (w.rank() != 2 || w[1] != a[-1]) {
    throw ShapeError("linear: w has shape ", w, ", expected [N, ", a[-1], "] to match a ", a);
  }
  if (options.bias && options.bias->shape != Shape{w[0]}) {
    throw ShapeError("linear: bias has shape ", options.bias->shape, ", expected [", w[0], "] to match w ", w);
  }
}

bool is_rotated(const Operand& x) { return x.quantized() != nullptr && x.quantized()->scheme.hadamard; }

bool is_rotated_along_sum(const Operand& x) {
  return is_rotated(x) && (x.quantized()->axis == Axis::kColumn) == x.is_transposed();
}

// The operand as a back end wants it. `storage` holds whatever had to be made for that.
Operand prepared(const Context& ctx, const Operand& x, bool rotations_cancel, Tensor& storage) {
  if (x.quantized() == nullptr) {
    storage = with_mergeable_rows(ctx, x.plain());
  } else if (is_rotated(x) && !rotations_cancel) {
    storage = dequantize(ctx, *x.quantized());
  } else {
    return x;
  }
  return x.is_transposed() ? Operand(storage).transposed() : Operand(storage);
}

}  // namespace

Operand Operand::transposed() const {
  if (shape().rank() != 2) {
    throw ShapeError("transposed: the operand has shape ", shape(), ", expected a matrix");
  }
  Operand result = *this;
  result.transposed_ = !transposed_;
  return result;
}

Shape Operand::shape() const {
  const Shape& stored = quantized_ != nullptr ? quantized_->shape : plain_.shape;
  return transposed_ ? Shape{stored[1], stored[0]} : stored;
}

Tensor linear(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options) {
  check_operand("a", a, ctx);
  check_operand("w", w, ctx);
  if (options.bias) {
    check_values("linear", "bias", *options.bias, ctx);
  }
  const DType out_dtype = options.out_dtype.value_or(a.dtype());
  check_floating("linear", "out_dtype", out_dtype);
  Shape shape = a.shape();
  check_shapes(shape, w.shape(), options);

  shape[-1] = w.shape()[0];
  Tensor out = ctx.empty(shape, out_dtype);
  const bool cancel = is_rotated_along_sum(a) && is_rotated_along_sum(w);
  Tensor a_storage;
  Tensor w_storage;
  backend::gemm(ctx, prepared(ctx, a, cancel, a_storage), prepared(ctx, w, cancel, w_storage), options, out);
  return out;
}

Tensor sum_rows(const Context& ctx, const TensorView& x, DType out_dtype) {
  check_values("sum_rows", "x", x, ctx);
  check_floating("sum_rows", "out_dtype", out_dtype);
  if (x.shape.rank() < 1) {
    throw ShapeError("sum_rows: x has shape ", x.shape, ", expected at least 1 dimension");
  }
  Tensor out = ctx.empty({x.shape[-1]}, out_dtype);
  backend::sum_rows(ctx, with_mergeable_rows(ctx, x), out);
  return out;
}

}  // namespace nybble
