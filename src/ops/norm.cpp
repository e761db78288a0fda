#include "nybble/norm.h"

#include "core/fused.h"
#include "ops/common.h"
#include "ops/destination.h"

namespace nybble {
namespace {

/// A tensor that may be absent, as `checked_rows` gives it.
class OptionalRows {
 public:
  OptionalRows(const char* op, const char* name, const std::optional<TensorView>& x, const Shape& shape,
               const Context& ctx)
      : rows_(x ? std::optional(checked_rows(op, name, *x, shape, ctx)) : std::nullopt) {}

  [[nodiscard]] std::optional<TensorView> view() const { return rows_; }

 private:
  std::optional<Tensor> rows_;
};

void check_settings(const char* op, const Norm& norm) {
  if (!(norm.eps >= 0) || !numerics::is_finite(norm.eps)) {
    throw ValueError(op, ": eps is ", norm.eps, ", expected a finite number, 0 or more");
  }
  if (norm.zero_centered_gamma && !norm.weight) {
    throw ValueError(op, ": zero_centered_gamma is set, but there is no weight");
  }
}

/// An empty sum, which every device can take.
void fill_with_zeros(const Context& ctx, const TensorView& out) {
  backend::sum_rows(ctx, TensorView(nullptr, DType::kFloat32, {0, out.count()}, ctx.device),
                    TensorView(out.data, out.dtype, {out.count()}, ctx.device));
}

Tensor allocate_gradient(const char* name, const Context& ctx, const Shape& shape, DType dtype) {
  check_floating("norm_backward", name, dtype);
  return ctx.empty(shape, dtype);
}

}  // namespace

NormResult norm_forward(const Context& ctx, const TensorView& x, const Norm& norm, const OutputRequest& request) {
  constexpr const char* kOp = "norm";
  check_settings(kOp, norm);
  const Tensor rows = checked_rows(kOp, "x", x, ctx);
  const OptionalRows weight(kOp, "weight", norm.weight, {x.shape[-1]}, ctx);
  const OptionalRows bias(kOp, "bias", norm.bias, {x.shape[-1]}, ctx);

  Destination destination = allocate_destination(kOp, ctx, x.shape, x.dtype, request);
  Tensor statistics = ctx.empty({destination.rows, 2}, DType::kFloat32);
  if (fill_if_empty(ctx, destination)) {
    fill_with_zeros(ctx, statistics);
  } else {
    backend::apply_norm(ctx, rows, {norm.kind, norm.eps, weight.view(), bias.view(), norm.zero_centered_gamma},
                        statistics, destination);
  }
  return {std::move(destination.outputs), std::move(statistics)};
}

NormGradients norm_backward(const Context& ctx, const TensorView& grad_output, const TensorView& x,
                            const TensorView& statistics, const Norm& norm, const NormBackwardOptions& options) {
  constexpr const char* kOp = "norm_backward";
  check_settings(kOp, norm);
  const Tensor rows = checked_rows(kOp, "x", x, ctx);
  const Tensor grad = checked_rows(kOp, "grad_output", grad_output, x.shape, ctx);
  const Shape features{x.shape[-1]};
  const OptionalRows weight(kOp, "weight", norm.weight, features, ctx);
  const OptionalRows extra(kOp, "extra_grad_output", options.extra_grad_output, x.shape, ctx);
  const OptionalRows residual(kOp, "residual_grad", options.residual_grad, x.shape, ctx);
  check_state(kOp, "statistics", statistics, 2 * rows.shape[0], ctx);

  NormGradients gradients{allocate_gradient("input_dtype", ctx, x.shape, options.input_dtype.value_or(x.dtype))};
  if (options.weight_dtype) {
    gradients.weight = allocate_gradient("weight_dtype", ctx, features, *options.weight_dtype);
  }
  if (options.bias_dtype) {
    gradients.bias = allocate_gradient("bias_dtype", ctx, features, *options.bias_dtype);
  }
  if (x.count() != 0) {
    backend::differentiate_norm(ctx, {grad, rows, statistics, extra.view(), residual.view()},
                                {norm.kind, norm.eps, weight.view(), std::nullopt, norm.zero_centered_gamma},
                                gradients);
    return gradients;
  }
  for (const std::optional<Tensor>& sum : {gradients.weight, gradients.bias}) {
    if (sum) {
      fill_with_zeros(ctx, *sum);
    }
  }
  return gradients;
}

}  // namespace nybble
