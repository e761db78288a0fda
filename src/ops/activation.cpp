#include "nybble/activation.h"

#include "core/formula.h"
#include "core/fused.h"
#include "nybble/function.h"
#include "nybble/names.h"
#include "ops/common.h"
#include "ops/destination.h"

namespace nybble {
namespace {

/// The shape of the forward pass's result.
Shape checked_output_shape(const char* op, Shape shape, const Nonlinearity& f) {
  if (f.function != nullptr && (f.activation != Activation::kIdentity || f.clamp)) {
    throw ValueError(op, ": a function is given together with an activation or a clamp, expected one of them");
  }
  if (f.clamp && (!f.gated || f.activation != Activation::kSilu)) {
    throw ValueError(op, ": clamp is given for ", f.gated ? "gated " : "ungated ", name_of(f.activation),
                     ", expected gated silu");
  }
  if (f.clamp &&
      !(f.clamp->limit >= 0 && numerics::is_finite(f.clamp->alpha) && numerics::is_finite(f.clamp->linear_offset))) {
    throw ValueError(op, ": clamp has limit ", f.clamp->limit, ", alpha ", f.clamp->alpha, " and linear_offset ",
                     f.clamp->linear_offset, ", expected a limit of 0 or more and the others finite");
  }
  if (f.gated && shape[-1] % 2 != 0) {
    throw ShapeError(op, ": x has shape ", shape, ", expected an even last dimension for a gate");
  }
  shape[-1] /= f.gated ? 2 : 1;
  return shape;
}

/// The formula reads `x` or its two halves, and then the gradient.
void apply_function(const Context& ctx, const Formula& formula, TensorView x, const std::optional<TensorView>& grad,
                    bool gated, const Destination& destination) {
  x.shape[1] /= gated ? 2 : 1;
  std::vector<Operand> inputs{x};
  if (gated) {
    x.data = matrix_of(x).at(0, x.shape[1]);
    inputs.emplace_back(x);
  }
  if (grad) {
    inputs.emplace_back(*grad);
  }
  backend::apply_formula(ctx, formula, x.shape, inputs, destination);
}

Outputs apply(const Context& ctx, const TensorView& x, const std::optional<TensorView>& grad_output,
              const Nonlinearity& f, Destination destination) {
  const Formula* formula =
      f.function != nullptr ? &f.function->formula("activation", f.gated ? 2 : 1, grad_output.has_value()) : nullptr;
  if (!fill_if_empty(ctx, destination)) {
    formula != nullptr ? apply_function(ctx, *formula, x, grad_output, f.gated, destination)
                       : backend::apply_activation(ctx, x, grad_output, f, destination);
  }
  return std::move(destination.outputs);
}

}  // namespace

Outputs activation_forward(const Context& ctx, const TensorView& x, const Nonlinearity& nonlinearity,
                           const OutputRequest& request) {
  constexpr const char* kOp = "activation";
  const Tensor rows = checked_rows(kOp, "x", x, ctx);
  const Shape shape = checked_output_shape(kOp, x.shape, nonlinearity);
  return apply(ctx, rows, std::nullopt, nonlinearity, allocate_destination(kOp, ctx, shape, x.dtype, request));
}

Outputs activation_backward(const Context& ctx, const TensorView& grad_output, const TensorView& x,
                            const Nonlinearity& nonlinearity, const OutputRequest& request) {
  constexpr const char* kOp = "activation_backward";
  const Tensor rows = checked_rows(kOp, "x", x, ctx);
  const Tensor grad =
      checked_rows(kOp, "grad_output", grad_output, checked_output_shape(kOp, x.shape, nonlinearity), ctx);
  return apply(ctx, rows, grad, nonlinearity, allocate_destination(kOp, ctx, x.shape, x.dtype, request));
}

Outputs make_outputs(const Context& ctx, const TensorView& x, const OutputRequest& request) {
  constexpr const char* kOp = "quantize";
  check_values(kOp, "x", x, ctx);
  if (x.shape.rank() == 0) {
    throw ShapeError(kOp, ": x is a scalar, expected a shape [..., features]");
  }
  Destination destination = allocate_destination(kOp, ctx, x.shape, x.dtype, request);
  // The quantizer and the sum each read any strides in place, which beats a copy.
  const bool worth_fusing = request.row_sum && !destination.copies().empty() && x.strides[-1] == 1;
  if (request.plain || destination.dtype != x.dtype || worth_fusing) {
    return apply(ctx, checked_rows(kOp, "x", x, ctx), std::nullopt, {}, std::move(destination));
  }
  fill_from(ctx, flatten_rows(ctx, x), destination);
  return std::move(destination.outputs);
}

}  // namespace nybble
