#include "nybble/linear.h"

#include "nybble/transfer.h"

namespace nybble {
namespace {

template <class Generator>
Tensor generate(const Context& ctx, const Shape& shape, Generator next) {
  const Tensor tensor = Context{}.empty(shape, DType::kFloat32);
  std::generate_n(tensor.as<float>(), tensor.count(), next);
  return to_device(ctx, tensor);
}

}  // namespace

Linear::Linear(const Context& ctx, std::int64_t in_features, std::int64_t out_features, const Recipe& recipe,
               std::uint64_t seed)
    : ctx_(ctx), recipe_(recipe), random_(seed) {
  recipe.validate();
  std::normal_distribution<float> normal(0, 0.023F);
  weight_ = generate(ctx, {out_features, in_features}, [&] { return normal(random_); });
  bias_ = generate(ctx, {out_features}, [] { return 0.0F; });
  if (recipe.delayed) {
    multipliers_ = generate(ctx, {3}, [] { return 1.0F; });
    history_ = generate(ctx, {3, recipe.delayed->history_length}, [] { return 0.0F; });
  }
}

PassState Linear::state(std::uint64_t seed, bool recording) const {
  PassState state{.seed = seed};
  if (recipe_.delayed) {
    state.scales = {multipliers_, recording ? std::optional<TensorView>(history_) : std::nullopt};
  }
  return state;
}

Tensor Linear::forward(const TensorView& input) {
  const PassState pass = state(random_(), true);
  ForwardResult result = linear_forward(ctx_, recipe_, input, weight_, {.bias = bias_}, pass);
  if (pass.scales) {
    pass.scales->update_forward(ctx_, recipe_);
  }
  saved_ = std::move(result.saved);
  return std::move(result.output);
}

Gradients Linear::backward(const TensorView& grad_output) {
  if (!saved_) {
    throw ValueError("Linear::backward: each call needs a call of forward before it");
  }
  const PassState pass = state(random_(), true);
  const BackwardOptions options{.weight_dtype = weight_.dtype, .bias_dtype = bias_.dtype};
  Gradients gradients = linear_backward(ctx_, recipe_, grad_output, *saved_, options, pass);
  if (pass.scales) {
    pass.scales->update_backward(ctx_, recipe_);
  }
  saved_.reset();
  return gradients;
}

Tensor Linear::evaluate(const TensorView& input) const {
  const ForwardOptions options{.bias = bias_, .needs_input_grad = false, .needs_weight_grad = false};
  return linear_forward(ctx_, recipe_, input, weight_, options, state(0, false)).output;
}

}  // namespace nybble
