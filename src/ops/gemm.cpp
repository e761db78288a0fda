#include "nybble/gemm.h"

#include <deque>

#include "ops/common.h"
#include "ops/gemm/choice.h"
#include "ops/gemm/source.h"

namespace nybble {
namespace {

void check_linear(const Context& ctx, const Operand& a, const Operand& w, const std::optional<TensorView>& bias) {
  check_operand("linear", "a", a, ctx);
  check_operand("linear", "w", w, ctx);
  const Shape a_shape = a.shape();
  const Shape w_shape = w.shape();
  if (a_shape.rank() < 1) {
    throw ShapeError("linear: a has shape ", a_shape, ", expected at least 1 dimension");
  }
  if (w_shape.rank() != 2 || w_shape[1] != a_shape[-1]) {
    throw ShapeError("linear: w has shape ", w_shape, ", expected [N, ", a_shape[-1], "] to match a ", a_shape);
  }
  if (bias) {
    check_values("linear", "bias", *bias, ctx);
    if (bias->shape != Shape{w_shape[0]}) {
      throw ShapeError("linear: bias has shape ", bias->shape, ", expected [", w_shape[0], "] to match w ", w_shape);
    }
  }
}

std::optional<Matrix> row_of(const std::optional<TensorView>& x) {
  return x ? std::optional(matrix_at(*x, 0)) : std::nullopt;
}

}  // namespace

Operand Operand::transposed() const {
  if (shape().rank() < 2) {
    throw ShapeError("transposed: the operand has shape ", shape(), ", expected at least 2 dimensions");
  }
  Operand result = *this;
  result.transposed_ = !transposed_;
  return result;
}

Shape Operand::shape() const {
  Shape shape = quantized_ != nullptr ? quantized_->shape : plain_.shape;
  if (transposed_) {
    std::swap(shape[-1], shape[-2]);
  }
  return shape;
}

Tensor linear(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options) {
  check_linear(ctx, a, w, options.bias);
  const DType out_dtype = options.out_dtype.value_or(a.dtype());
  check_floating("linear", "out_dtype", out_dtype);
  Shape shape = a.shape();
  shape[-1] = w.shape()[0];
  Tensor out = ctx.empty(shape, out_dtype);

  const bool cancel = rotations_cancel(a, w);
  GemmSource left(ctx, a, cancel);
  const GemmSource right(ctx, w, cancel);
  if (left.plain() != nullptr && !left.merged()) {
    left.copy();
  }
  GemmJob job{.w = right.matrix(0), .out = matrix_of(out), .bias = row_of(options.bias)};
  if (const std::optional<GemmOperand> merged = left.merged()) {
    job.a = *merged;
    run_gemm(ctx, {.jobs = {&job, 1}, .narrow_cores = options.narrow_cores});
    return out;
  }
  std::vector<GemmJob> jobs;
  for (Index i = 0; i < shape.count(2); ++i) {
    job.a = left.matrix(i);
    job.out = matrix_at(out, i);
    jobs.push_back(job);
  }
  run_gemm(ctx, {.jobs = jobs, .narrow_cores = options.narrow_cores});
  return out;
}

void linear_each(const Context& ctx, std::span<const Product> products, NarrowCores narrow_cores) {
  std::deque<GemmSource> sources;
  std::vector<GemmJob> jobs;
  jobs.reserve(products.size());
  for (const auto& [a, w, out, bias, accumulate] : products) {
    check_linear(ctx, a, w, bias);
    check_values("linear_each", "out", out, ctx);
    if (a.shape().rank() != 2 || out.shape != Shape{a.shape()[0], w.shape()[0]}) {
      throw ShapeError("linear_each: out has shape ", out.shape, ", expected the product of the matrices a ", a.shape(),
                       " and w ", w.shape(), " transposed");
    }
    const bool cancel = rotations_cancel(a, w);
    const Matrix matrix = matrix_at(out, 0);
    jobs.push_back({sources.emplace_back(ctx, a, cancel).matrix(0), sources.emplace_back(ctx, w, cancel).matrix(0),
                    matrix, accumulate ? std::optional(matrix) : std::nullopt, row_of(bias)});
  }
  run_gemm(ctx, {.jobs = jobs, .narrow_cores = narrow_cores}, {.are_groups = jobs.size() > 1});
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
