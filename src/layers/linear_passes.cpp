// The forward and backward passes of every linear layer, composed from quantize and linear.
#include <vector>

#include "nybble/gemm.h"
#include "nybble/linear.h"
#include "ops/common.h"

namespace nybble {
namespace {

enum Role : std::uint8_t { kInput, kWeight, kGradient };

const SchemePair& schemes_of(const Recipe& recipe, Role role) {
  return role == kInput ? recipe.input : (role == kWeight ? recipe.weight : recipe.gradient);
}

QuantizeOptions options_for(const Recipe& recipe, Role role, const PassState& state) {
  if (recipe.delayed.has_value() != state.scales.has_value()) {
    throw ValueError("linear: scales are ",
                     state.scales ? "given, but the recipe has no" : "missing, but the recipe has", " delayed scaling");
  }
  QuantizeOptions options{
      .seed = state.seed + role * 0x9E3779B97F4A7C15ULL, .seed_offset = state.seed_offset, .for_gemm = true};
  if (state.scales) {
    options.delayed = {.multiplier = state.scales->multipliers[role]};
    if (state.scales->history) {
      options.delayed->amax = (*state.scales->history)[role][0];
    }
  }
  return options;
}

struct Copies {
  std::optional<QuantizedTensor> rowwise;
  std::optional<QuantizedTensor> columnwise;
};

Copies quantize_as(const Context& ctx, const Recipe& recipe, Role role, const TensorView& x, bool rowwise,
                   bool columnwise, const PassState& state) {
  const SchemePair& schemes = schemes_of(recipe, role);
  const QuantizeOptions options = options_for(recipe, role, state);
  if (rowwise && columnwise) {
    QuantizedPair pair = quantize_both(ctx, x, schemes.rowwise, schemes.columnwise, options);
    return {std::move(pair.rowwise), std::move(pair.columnwise)};
  }
  Copies copies;
  if (rowwise) {
    copies.rowwise = quantize(ctx, x, schemes.rowwise, Axis::kRow, options);
  } else if (columnwise) {
    copies.columnwise = quantize(ctx, x, schemes.columnwise, Axis::kColumn, options);
  }
  return copies;
}

// Gives a [tokens, features] result the leading dimensions of `like`.
Tensor unflatten(Tensor matrix, Shape like) {
  like[-1] = matrix.shape[1];
  return {TensorView(matrix.data, matrix.dtype, like, matrix.device), std::move(matrix.owner)};
}

void update_rows(const Context& ctx, const Recipe& recipe, std::span<const LayerScales> layers, Role first, Role last) {
  std::vector<DelayedUpdate> updates;
  for (const LayerScales& scales : layers) {
    if (!recipe.delayed || !scales.history) {
      throw ValueError("update: needs a recipe with delayed scaling and scales with a history");
    }
    const TensorView& history = *scales.history;
    for (int role = first; role <= last; ++role) {
      updates.push_back({history[role], scales.multipliers[role], schemes_of(recipe, Role(role)).rowwise.format});
    }
  }
  update_delayed_scales(ctx, updates, recipe.delayed.value_or(DelayedScaling{}));
}

void check_weight(const Context& ctx, const TensorView& weight) {
  check_values("linear", "weight", weight, ctx);
  if (weight.shape.rank() != 2) {
    throw ShapeError("linear: weight has shape ", weight.shape, ", expected a matrix");
  }
}

}  // namespace

void LayerScales::update_forward(const Context& ctx, const Recipe& recipe) const {
  update_rows(ctx, recipe, {this, 1}, kInput, kWeight);
}

void LayerScales::update_backward(const Context& ctx, const Recipe& recipe) const {
  update_rows(ctx, recipe, {this, 1}, kGradient, kGradient);
}

void update_scales(const Context& ctx, const Recipe& recipe, std::span<const LayerScales> layers, bool after_backward) {
  update_rows(ctx, recipe, layers, kInput, after_backward ? kGradient : kWeight);
}

QuantizedPair quantize_weight(const Context& ctx, const Recipe& recipe, const TensorView& weight,
                              const PassState& state) {
  check_weight(ctx, weight);
  return quantize_both(ctx, weight, recipe.weight.rowwise, recipe.weight.columnwise,
                       options_for(recipe, kWeight, state));
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): quantize_as makes exactly the copies that it is asked for.
ForwardResult linear_forward(const Context& ctx, const Recipe& recipe, const TensorView& input,
                             const TensorView& weight, const ForwardOptions& options, const PassState& state) {
  check_values("linear", "input", input, ctx);
  check_weight(ctx, weight);
  if (input.shape.rank() < 1 || input.shape[-1] != weight.shape[1]) {
    throw ShapeError("linear: input has shape ", input.shape, ", expected [..., ", weight.shape[1],
                     "] to match weight ", weight.shape);
  }
  Copies x = quantize_as(ctx, recipe, kInput, flatten_rows(ctx, input), true, options.needs_weight_grad, state);
  const QuantizedPair* cached = options.quantized_weight;
  Copies w = cached != nullptr ? Copies{cached->rowwise, cached->columnwise}
                               : quantize_as(ctx, recipe, kWeight, weight, true, options.needs_input_grad, state);
  Tensor output = linear(ctx, *x.rowwise, *w.rowwise, {options.bias, options.out_dtype, recipe.narrow_cores});
  return {unflatten(std::move(output), input.shape),
          {std::move(x.columnwise), options.needs_input_grad ? std::move(w.columnwise) : std::nullopt}};
}

Gradients linear_backward(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                          const SavedOperands& saved, const BackwardOptions& options, const PassState& state) {
  check_values("linear_backward", "grad_output", grad_output, ctx);
  const Shape& shape = grad_output.shape;
  if (shape.rank() < 1 || (saved.weight && saved.weight->shape[0] != shape[-1]) ||
      (saved.input && saved.input->shape[0] != shape.count(1))) {
    throw ShapeError("linear_backward: grad_output has shape ", shape, ", expected that of the forward pass's output");
  }
  const Tensor flat = flatten_rows(ctx, grad_output);
  const Copies dy = quantize_as(ctx, recipe, kGradient, flat, saved.weight.has_value(), saved.input.has_value(), state);

  Gradients gradients;
  if (options.bias_dtype) {
    gradients.bias = sum_rows(ctx, flat, *options.bias_dtype);
  }
  if (saved.weight) {
    const GemmOptions gemm{.out_dtype = options.input_dtype.value_or(grad_output.dtype),
                           .narrow_cores = recipe.narrow_cores};
    gradients.input = unflatten(linear(ctx, *dy.rowwise, Operand(*saved.weight).transposed(), gemm), shape);
  }
  if (saved.input) {
    const Operand dy_t = Operand(*dy.columnwise).transposed();
    const Operand x_t = Operand(*saved.input).transposed();
    const GemmOptions gemm{.out_dtype = options.weight_dtype.value_or(grad_output.dtype),
                           .narrow_cores = recipe.narrow_cores};
    if (options.column_major_weight_grad) {
      const Tensor transposed = linear(ctx, x_t, dy_t, gemm);
      gradients.weight = {transposed.transposed(), transposed.owner};
    } else {
      gradients.weight = linear(ctx, dy_t, x_t, gemm);
    }
  }
  return gradients;
}
// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace nybble
