// The backward pass of every linear layer: produce and quantize the output's gradient, then two products.
#include "core/tasks.h"
#include "layers/passes.h"
#include "nybble/matmul.h"
#include "ops/common.h"

namespace nybble {
namespace {

using namespace layers;

void check_saved(const TensorView& grad_output, std::span<const std::int64_t> tokens,
                 std::span<const SavedOperands> saved, const BackwardOptions& options) {
  if (saved.size() != tokens.size()) {
    throw ShapeError("linear_backward: saved has ", saved.size(), " entries, expected ", tokens.size(), " experts");
  }
  const Shape& output = options.activation ? options.activation->output.shape : grad_output.shape;
  bool fits = output.rank() >= 1 && output.count(1) == grad_output.shape.count(1);
  for (std::size_t e = 0; fits && e < saved.size(); ++e) {
    const auto& [input, weight] = saved[e];
    if (input.has_value() != saved[0].input.has_value() || weight.has_value() != saved[0].weight.has_value()) {
      throw ValueError("linear_backward: expert ", e, " has saved other operands than the first, expected the same");
    }
    fits = (!weight || weight->shape[0] == output[-1]) && (!input || input->shape[0] == tokens[e]);
  }
  if (!fits) {
    throw ShapeError("linear_backward: grad_output has shape ", grad_output.shape,
                     ", expected that of the forward pass's output");
  }
}

// Each expert's quantized copies of the gradient of the layer's own output, and its bias gradient.
std::vector<Outputs> output_gradients(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                                      const ExpertRows& rows, std::span<const SavedOperands> saved,
                                      const BackwardOptions& options, const PassState& state) {
  const Tensor flat = flatten_rows(ctx, grad_output);
  const Tensor output = options.activation ? flatten_rows(ctx, options.activation->output) : Tensor{};
  std::vector<Outputs> dy(saved.size());
  std::vector<std::int64_t> elements(saved.size());
  for (std::size_t e = 0; e < saved.size(); ++e) {
    elements[e] = rows.of(flat, e).count();
  }
  backend::run_tasks(ctx, elements, [&](const Context& own, std::size_t e) {
    OutputRequest request =
        request_for(recipe, kGradient, e, state, saved[e].weight.has_value(), saved[e].input.has_value());
    request.row_sum = options.bias_dtype;
    dy[e] = options.activation ? activation_backward(own, rows.of(flat, e), rows.of(output, e),
                                                     options.activation->nonlinearity, request)
                               : make_outputs(own, rows.of(flat, e), request);
  });
  return dy;
}

Product product_of(const WeightGradient& gradient) {
  const auto& [dy, x, out, accumulate] = gradient;
  if (out.shape.rank() == 2 && out.strides[0] < out.strides[1]) {
    return {x.transposed(), dy.transposed(), out.transposed(), std::nullopt, accumulate};
  }
  return {dy.transposed(), x.transposed(), out, std::nullopt, accumulate};
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): all experts save the same operands, and get the copies to match.
Tensor input_gradient(const Context& ctx, const Recipe& recipe, std::span<const Outputs> dy, const ExpertRows& rows,
                      std::span<const SavedOperands> saved, DType dtype) {
  Tensor dx = ctx.empty({rows.total(), saved[0].weight->shape[1]}, dtype);
  std::vector<Product> products;
  products.reserve(saved.size());
  for (std::size_t e = 0; e < saved.size(); ++e) {
    products.push_back({*dy[e].rowwise, Operand(*saved[e].weight).transposed(), rows.of(dx, e)});
  }
  linear_each(ctx, products, recipe.narrow_cores);
  return dx;
}

std::vector<Tensor> new_weight_gradients(const Context& ctx, const Recipe& recipe, std::span<const Outputs> dy,
                                         std::span<const SavedOperands> saved, DType dtype,
                                         const BackwardOptions& options) {
  std::int64_t rows = dy[0].columnwise->shape[1];
  std::int64_t cols = saved[0].input->shape[1];
  if (options.column_major_weight_grad) {
    std::swap(rows, cols);
  }
  const bool is_stacked = options.weight_gradients == WeightGradients::kStacked;
  std::vector<Tensor> dw(is_stacked ? 1 : saved.size());
  for (Tensor& gradient : dw) {
    gradient = ctx.empty(is_stacked ? Shape{std::ssize(saved), rows, cols} : Shape{rows, cols}, dtype);
    if (options.column_major_weight_grad) {
      gradient = {gradient.transposed(), gradient.owner};
    }
  }
  std::vector<Product> products;
  products.reserve(saved.size());
  for (std::size_t e = 0; e < saved.size(); ++e) {
    const TensorView out = is_stacked ? dw[0][static_cast<std::int64_t>(e)] : dw[e];
    products.push_back(product_of({*dy[e].columnwise, *saved[e].input, out}));
  }
  linear_each(ctx, products, recipe.narrow_cores);
  return dw;
}
// NOLINTEND(bugprone-unchecked-optional-access)

template <class T>
std::optional<T> only(std::vector<T>& values) {
  return values.empty() ? std::nullopt : std::optional(std::move(values[0]));
}

}  // namespace

GroupedGradients grouped_linear_backward(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                                         std::span<const std::int64_t> tokens, std::span<const SavedOperands> saved,
                                         const BackwardOptions& options, const PassState& state) {
  check_values("linear_backward", "grad_output", grad_output, ctx);
  const ExpertRows rows("grad_output", grad_output, tokens);
  check_saved(grad_output, tokens, saved, options);
  std::vector<Outputs> dy = output_gradients(ctx, recipe, grad_output, rows, saved, options, state);

  GroupedGradients gradients;
  if (saved[0].weight) {
    const DType dtype = options.input_dtype.value_or(grad_output.dtype);
    gradients.input = unflatten(input_gradient(ctx, recipe, dy, rows, saved, dtype), grad_output.shape);
  }
  const bool defers = options.weight_gradients == WeightGradients::kDeferred;
  if (saved[0].input && !defers) {
    const DType dtype = options.weight_dtype.value_or(grad_output.dtype);
    gradients.weights = new_weight_gradients(ctx, recipe, dy, saved, dtype, options);
  }
  for (Outputs& expert : dy) {
    if (expert.columnwise && defers) {
      gradients.deferred.push_back(std::move(*expert.columnwise));
    }
    if (expert.row_sum) {
      gradients.biases.push_back(std::move(*expert.row_sum));
    }
  }
  if (gradients.input && options.norm) {
    const auto& [norm, input, statistics, norm_options] = *options.norm;
    NormGradients through = norm_backward(ctx, *gradients.input, input, statistics, norm, norm_options);
    gradients.input = std::move(through.input);
    gradients.norm_weight = std::move(through.weight);
    gradients.norm_bias = std::move(through.bias);
  }
  return gradients;
}

Gradients linear_backward(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                          const SavedOperands& saved, const BackwardOptions& options, const PassState& state) {
  const std::int64_t tokens = grad_output.shape.count(1);
  GroupedGradients all = grouped_linear_backward(ctx, recipe, grad_output, {&tokens, 1}, {&saved, 1}, options, state);
  return {std::move(all.input),       only(all.weights),        only(all.biases),
          std::move(all.norm_weight), std::move(all.norm_bias), only(all.deferred)};
}

void weight_gradients(const Context& ctx, std::span<const WeightGradient> gradients, NarrowCores narrow_cores) {
  std::vector<Product> products;
  products.reserve(gradients.size());
  for (const WeightGradient& gradient : gradients) {
    products.push_back(product_of(gradient));
  }
  linear_each(ctx, products, narrow_cores);
}

}  // namespace nybble
