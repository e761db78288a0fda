#include "layers/passes.h"

#include <numeric>

namespace nybble {
namespace layers {
namespace {

const SchemePair& schemes_of(const Recipe& recipe, Role role) {
  return role == kInput ? recipe.input : (role == kWeight ? recipe.weight : recipe.gradient);
}

void update_rows(const Context& ctx, const Recipe& recipe, std::span<const LayerScales> layers, Role first, Role last) {
  std::vector<DelayedUpdate> updates;
  for (const LayerScales& scales : layers) {
    if (!recipe.delayed || !scales.history) {
      throw ValueError("update: needs a recipe with delayed scaling and scales with a history");
    }
    const TensorView& history = *scales.history;
    for (std::int64_t start = 0; start < std::max<std::int64_t>(scales.multipliers.count(), 1); start += kRoles) {
      for (int role = first; role <= last; ++role) {
        updates.push_back(
            {history[start + role], scales.multipliers[start + role], schemes_of(recipe, Role(role)).rowwise.format});
      }
    }
  }
  update_delayed_scales(ctx, updates, recipe.delayed.value_or(DelayedScaling{}));
}

}  // namespace

QuantizeOptions quantize_options(const Recipe& recipe, Role role, std::size_t expert, const PassState& state) {
  if (recipe.delayed.has_value() != state.scales.has_value()) {
    throw ValueError("linear: scales are ",
                     state.scales ? "given, but the recipe has no" : "missing, but the recipe has", " delayed scaling");
  }
  const auto row = static_cast<std::int64_t>(expert * kRoles + role);
  QuantizeOptions options{
      .seed = state.seed + row * 0x9E3779B97F4A7C15ULL, .seed_offset = state.seed_offset, .for_gemm = true};
  if (state.scales) {
    options.delayed = {.multiplier = state.scales->multipliers[row]};
    if (state.scales->history) {
      options.delayed->amax = (*state.scales->history)[row][0];
    }
  }
  return options;
}

OutputRequest request_for(const Recipe& recipe, Role role, std::size_t expert, const PassState& state, bool rowwise,
                          bool columnwise) {
  const SchemePair& schemes = schemes_of(recipe, role);
  return {.plain = false,
          .rowwise = rowwise ? std::optional(schemes.rowwise) : std::nullopt,
          .columnwise = columnwise ? std::optional(schemes.columnwise) : std::nullopt,
          .quantize = quantize_options(recipe, role, expert, state)};
}

void check_tokens(const char* name, const TensorView& x, std::span<const std::int64_t> tokens) {
  if (x.shape.rank() < 1 || tokens.empty()) {
    throw ShapeError("linear: ", name, " has shape ", x.shape, " for ", tokens.size(),
                     " experts, expected at least 1 dimension and 1 expert");
  }
  std::int64_t total = 0;
  for (std::size_t e = 0; e < tokens.size(); ++e) {
    if (tokens[e] < 0 || __builtin_add_overflow(total, tokens[e], &total)) {
      throw ValueError("linear: expert ", e, " has ", tokens[e], " tokens, expected 0 to ", x.shape.count(1));
    }
  }
  if (total != x.shape.count(1)) {
    throw ShapeError("linear: ", name, " has shape ", x.shape, ", expected the experts' ", total, " tokens");
  }
}

TensorView Batch::rows(const TensorView& matrix, std::size_t index) const {
  const std::span before = tokens_.first(expert(index));
  TensorView rows = matrix;
  rows.shape[0] = tokens_[expert(index)];
  if (rows.count() != 0) {
    rows.data =
        matrix.as<std::byte>() + std::reduce(before.begin(), before.end()) * matrix.strides[0] * size_of(matrix.dtype);
  }
  return rows;
}

Tensor unflatten(Tensor matrix, Shape like) {
  like[-1] = matrix.shape[1];
  return {TensorView(matrix.data, matrix.dtype, like, matrix.device), std::move(matrix.owner)};
}

}  // namespace layers

void LayerScales::update_forward(const Context& ctx, const Recipe& recipe) const {
  layers::update_rows(ctx, recipe, {this, 1}, layers::kInput, layers::kWeight);
}

void LayerScales::update_backward(const Context& ctx, const Recipe& recipe) const {
  layers::update_rows(ctx, recipe, {this, 1}, layers::kGradient, layers::kGradient);
}

void update_scales(const Context& ctx, const Recipe& recipe, std::span<const LayerScales> layers, bool after_backward) {
  layers::update_rows(ctx, recipe, layers, layers::kInput, after_backward ? layers::kGradient : layers::kWeight);
}

}  // namespace nybble
