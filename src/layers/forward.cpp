// The forward pass of every linear layer: produce and quantize the input, quantize the weights, multiply.
#include "layers/passes.h"
#include "nybble/matmul.h"
#include "ops/common.h"

namespace nybble {
namespace {

using namespace layers;

void check_matrix(const Context& ctx, const TensorView& weight) {
  check_values("linear", "weight", weight, ctx);
  if (weight.shape.rank() != 2) {
    throw ShapeError("linear: weight has shape ", weight.shape, ", expected a matrix");
  }
}

void check_weights(const Context& ctx, std::span<const TensorView> weights, std::size_t experts) {
  if (weights.size() != experts) {
    throw ShapeError("linear: there are ", weights.size(), " weights, expected one for each of ", experts, " experts");
  }
  for (const TensorView& weight : weights) {
    check_matrix(ctx, weight);
    if (weight.shape != weights[0].shape) {
      throw ShapeError("linear: a weight has shape ", weight.shape, ", expected ", weights[0].shape, " like the first");
    }
  }
}

void check_options(const TensorView& input, std::span<const TensorView> weights, const ForwardOptions& options) {
  const Shape& weight = weights[0].shape;
  const auto* nonlinearity = std::get_if<Nonlinearity>(&options.producer);
  const std::int64_t width = weight[1] * (nonlinearity != nullptr && nonlinearity->gated ? 2 : 1);
  if (input.shape[-1] != width) {
    throw ShapeError("linear: input has shape ", input.shape, ", expected [..., ", width, "] to match weight ", weight);
  }
  const Shape biases{std::ssize(weights), weight[0]};
  if (options.bias && options.bias->shape != biases && (biases[0] != 1 || options.bias->shape != Shape{weight[0]})) {
    throw ShapeError("linear: bias has shape ", options.bias->shape, ", expected ",
                     biases[0] == 1 ? Shape{weight[0]} : biases, " to match weight ", weight);
  }
  if (std::holds_alternative<Norm>(options.producer) && weights.size() != 1) {
    throw ValueError("linear: producer is a norm, but there are ", weights.size(), " experts, expected 1");
  }
  check_floating("linear", "out_dtype", options.out_dtype.value_or(input.dtype));
}

Outputs produce(const Context& ctx, const TensorView& x, const ForwardOptions& options, const OutputRequest& request,
                std::optional<Tensor>& statistics) {
  if (const auto* nonlinearity = std::get_if<Nonlinearity>(&options.producer)) {
    return activation_forward(ctx, x, *nonlinearity, request);
  }
  if (const auto* norm = std::get_if<Norm>(&options.producer)) {
    OutputRequest rounded = request;
    rounded.dtype = options.out_dtype;
    NormResult result = norm_forward(ctx, x, *norm, rounded);
    statistics = std::move(result.statistics);
    return std::move(result.outputs);
  }
  return make_outputs(ctx, x, request);
}

// Stands for the weight of an expert without tokens, of which no product reads anything.
Outputs unwritten(const Context& ctx, const TensorView& weight, const OutputRequest& request) {
  const auto empty = [&](const std::optional<Scheme>& scheme, Axis axis) {
    return scheme
               ? std::optional(QuantizedTensor::empty(ctx, *scheme, weight.shape, axis, weight.dtype, gemm_layout(ctx)))
               : std::nullopt;
  };
  return {.rowwise = empty(request.rowwise, Axis::kRow), .columnwise = empty(request.columnwise, Axis::kColumn)};
}

Outputs weight_copies(const Context& ctx, const Recipe& recipe, const TensorView& weight, std::size_t expert,
                      bool is_idle, const ForwardOptions& options, const PassState& state) {
  if (options.quantized_weight != nullptr) {
    const QuantizedPair& pair = options.quantized_weight[expert];
    if (!is_idle) {
      backend::warm(ctx, pair.rowwise.data);
    }
    return {.rowwise = pair.rowwise,
            .columnwise = options.needs_input_grad ? std::optional(pair.columnwise) : std::nullopt};
  }
  const OutputRequest request = request_for(recipe, kWeight, expert, state, true, options.needs_input_grad);
  const bool records_amax = state.scales && state.scales->history;
  return is_idle && !records_amax ? unwritten(ctx, weight, request) : make_outputs(ctx, weight, request);
}

}  // namespace

QuantizedPair quantize_weight(const Context& ctx, const Recipe& recipe, const TensorView& weight,
                              const PassState& state) {
  check_matrix(ctx, weight);
  return quantize_both(ctx, weight, recipe.weight.rowwise, recipe.weight.columnwise,
                       quantize_options(recipe, kWeight, 0, state));
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): the row-wise copies are always asked for.
GroupedForwardResult grouped_linear_forward(const Context& ctx, const Recipe& recipe, const TensorView& input,
                                            std::span<const std::int64_t> tokens, std::span<const TensorView> weights,
                                            const ForwardOptions& options, const PassState& state) {
  check_values("linear", "input", input, ctx);
  check_tokens("input", input, tokens);
  check_weights(ctx, weights, tokens.size());
  check_options(input, weights, options);
  const Tensor flat = flatten_rows(ctx, input);
  const bool has_biases = options.bias && options.bias->shape.rank() == 2;

  GroupedForwardResult result{ctx.empty({flat.shape[0], weights[0].shape[0]}, options.out_dtype.value_or(input.dtype)),
                              std::vector<SavedOperands>(tokens.size())};
  for_each_batch(ctx, tokens, weights[0].count(), [&](const Context& own, Batch& batch) {
    auto inputs = batch.vector<Outputs>();
    auto matrices = batch.vector<Outputs>();
    auto products = batch.vector<Product>();
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const std::size_t e = batch.expert(i);
      const OutputRequest request = request_for(recipe, kInput, e, state, true, options.needs_weight_grad);
      Outputs& x = inputs.emplace_back(produce(own, batch.rows(flat, i), options, request, result.statistics));
      Outputs& w = matrices.emplace_back(weight_copies(own, recipe, weights[e], e, tokens[e] == 0, options, state));
      products.push_back({*x.rowwise, *w.rowwise, batch.rows(result.output, i),
                          has_biases ? (*options.bias)[static_cast<std::int64_t>(e)] : options.bias});
      result.saved[e].input = std::move(x.columnwise);
      result.saved[e].weight = std::move(w.columnwise);
    }
    linear_each(own, products, recipe.narrow_cores);
  });
  result.output = unflatten(std::move(result.output), input.shape);
  return result;
}
// NOLINTEND(bugprone-unchecked-optional-access)

SavedOperands remake_saved(const Context& ctx, const Recipe& recipe, const TensorView& input, const TensorView& weight,
                           const ForwardOptions& options, const PassState& state) {
  SavedOperands saved;
  if (options.needs_weight_grad) {
    std::optional<Tensor> statistics;
    saved.input =
        produce(ctx, input, options, request_for(recipe, kInput, 0, state, false, true), statistics).columnwise;
  }
  if (options.needs_input_grad && options.quantized_weight != nullptr) {
    saved.weight = options.quantized_weight->columnwise;
  } else if (options.needs_input_grad) {
    check_matrix(ctx, weight);
    saved.weight = make_outputs(ctx, weight, request_for(recipe, kWeight, 0, state, false, true)).columnwise;
  }
  return saved;
}

ForwardResult linear_forward(const Context& ctx, const Recipe& recipe, const TensorView& input,
                             const TensorView& weight, const ForwardOptions& options, const PassState& state) {
  const std::int64_t tokens = input.shape.count(1);
  GroupedForwardResult result = grouped_linear_forward(ctx, recipe, input, {&tokens, 1}, {&weight, 1}, options, state);
  return {std::move(result.output), std::move(result.saved[0]), std::move(result.statistics)};
}

}  // namespace nybble
