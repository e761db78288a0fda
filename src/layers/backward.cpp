// The backward pass of every linear layer: produce and quantize the output's gradient, then two products.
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

Product product_of(const WeightGradient& gradient) {
  const auto& [dy, x, out, accumulate] = gradient;
  if (out.shape.rank() == 2 && out.strides[0] < out.strides[1]) {
    return {x.transposed(), dy.transposed(), out.transposed(), std::nullopt, accumulate};
  }
  return {dy.transposed(), x.transposed(), out, std::nullopt, accumulate};
}

std::vector<Tensor> empty_weight_gradients(const Context& ctx, std::int64_t experts, std::int64_t rows,
                                           std::int64_t cols, DType dtype, const BackwardOptions& options) {
  if (options.column_major_weight_grad) {
    std::swap(rows, cols);
  }
  const bool is_stacked = options.weight_gradients == WeightGradients::kStacked;
  std::vector<Tensor> gradients(is_stacked ? 1 : experts);
  for (Tensor& gradient : gradients) {
    gradient = ctx.empty(is_stacked ? Shape{experts, rows, cols} : Shape{rows, cols}, dtype);
    if (options.column_major_weight_grad) {
      gradient = {gradient.transposed(), gradient.owner};
    }
  }
  return gradients;
}

/// One backward pass, as far as the input of the products.
// NOLINTBEGIN(bugprone-unchecked-optional-access): all experts save the same operands, and get the copies to match.
struct BackwardPass {
  const Recipe& recipe;
  std::span<const SavedOperands> saved;
  const BackwardOptions& options;
  const PassState& state;
  const TensorView& grad_output;  ///< as a matrix, like the next
  const TensorView& output;       ///< if an activation follows
  GroupedGradients& gradients;    ///< with room for every result

  void operator()(const Context& ctx, Batch& batch) const {
    auto dy = batch.vector<Outputs>();
    for (std::size_t i = 0; i < batch.size(); ++i) {
      dy.push_back(output_gradient(ctx, batch, i));
    }
    auto products = batch.vector<Product>();
    if (gradients.input) {
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const QuantizedTensor& weight = *saved[batch.expert(i)].weight;
        if (dy[i].rowwise->shape[0] != 0) {
          backend::warm(ctx, weight.data);
        }
        products.push_back({*dy[i].rowwise, Operand(weight).transposed(), batch.rows(*gradients.input, i)});
      }
      linear_each(ctx, products, recipe.narrow_cores);
      products.clear();
    }
    if (!gradients.weights.empty()) {
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const std::size_t e = batch.expert(i);
        products.push_back(product_of({*dy[i].columnwise, *saved[e].input, weight_gradient(e)}));
      }
      linear_each(ctx, products, recipe.narrow_cores);
    }
    for (std::size_t i = 0; i < batch.size(); ++i) {
      if (!gradients.deferred.empty()) {
        gradients.deferred[batch.expert(i)] = std::move(*dy[i].columnwise);
      }
      if (dy[i].row_sum) {
        gradients.biases[batch.expert(i)] = std::move(*dy[i].row_sum);
      }
    }
  }

  /// The quantized copies of the gradient of one expert's own output, and its sum over rows.
  [[nodiscard]] Outputs output_gradient(const Context& ctx, const Batch& batch, std::size_t index) const {
    OutputRequest request = request_for(recipe, kGradient, batch.expert(index), state, saved[0].weight.has_value(),
                                        saved[0].input.has_value());
    request.row_sum = options.bias_dtype;
    const TensorView grad = batch.rows(grad_output, index);
    return options.activation
               ? activation_backward(ctx, grad, batch.rows(output, index), options.activation->nonlinearity, request)
               : make_outputs(ctx, grad, request);
  }

  [[nodiscard]] TensorView weight_gradient(std::size_t expert) const {
    return options.weight_gradients == WeightGradients::kStacked
               ? gradients.weights[0][static_cast<std::int64_t>(expert)]
               : gradients.weights[expert];
  }
};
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
  check_tokens("grad_output", grad_output, tokens);
  check_saved(grad_output, tokens, saved, options);
  if (options.activation) {
    check_values("linear_backward", "output", options.activation->output, ctx);
  }
  const Tensor flat = flatten_rows(ctx, grad_output);
  const Tensor output = options.activation ? flatten_rows(ctx, options.activation->output) : Tensor{};
  const auto& [saved_input, saved_weight] = saved[0];
  const std::int64_t rows = (options.activation ? output : flat).shape[1];
  const std::int64_t cols = saved_input ? saved_input->shape[1] : (saved_weight ? saved_weight->shape[1] : 0);

  GroupedGradients gradients;
  if (saved_weight) {
    gradients.input = ctx.empty({flat.shape[0], cols}, options.input_dtype.value_or(flat.dtype));
  }
  if (saved_input && options.weight_gradients == WeightGradients::kDeferred) {
    gradients.deferred.resize(saved.size());
  } else if (saved_input) {
    const DType dtype = options.weight_dtype.value_or(flat.dtype);
    gradients.weights = empty_weight_gradients(ctx, std::ssize(saved), rows, cols, dtype, options);
  }
  gradients.biases.resize(options.bias_dtype ? saved.size() : 0);
  for_each_batch(ctx, tokens, rows * cols, BackwardPass{recipe, saved, options, state, flat, output, gradients});

  if (gradients.input) {
    gradients.input = unflatten(std::move(*gradients.input), grad_output.shape);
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
