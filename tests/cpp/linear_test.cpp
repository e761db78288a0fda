// The Linear class: the two pure passes, and the state that it holds between them.
#include "support.h"

namespace nybble::test {
namespace {

constexpr Index kIn = 40;
constexpr Index kOut = 23;

Tensor scaled(Tensor x, float factor) {
  for (float& value : std::span(x.as<float>(), x.count())) {
    value *= factor;
  }
  return x;
}

class LinearLayer : public testing::Test {
 protected:
  const Context ctx;
  const Tensor x = random_tensor({2, 9, kIn}, DType::kFloat32, 1);
  const Tensor dy = random_tensor({2, 9, kOut}, DType::kFloat32, 2);
};

TEST_F(LinearLayer, MatchesThePureFunctions) {
  for (const std::string_view name : recipe_names()) {
    SCOPED_TRACE(name);
    Recipe chosen = recipe(name);
    chosen.gradient.rowwise.rounding = chosen.gradient.columnwise.rounding = Rounding::kNearest;  // no seed matters
    Linear layer(ctx, kIn, kOut, chosen);
    std::copy_n(dy.as<float>(), kOut, layer.bias().as<float>());

    std::vector<float> multipliers(3, 1.0F);
    std::vector<float> history;
    PassState state;
    if (chosen.delayed) {
      history.resize(3 * chosen.delayed->history_length);
      state.scales = {TensorView(multipliers.data(), {3}),
                      TensorView(history.data(), {3, chosen.delayed->history_length})};
    }
    for (int step = 0; step < 3; ++step) {
      const ForwardResult forward = linear_forward(ctx, chosen, x, layer.weight(), {.bias = layer.bias()}, state);
      const Gradients backward = linear_backward(ctx, chosen, dy, forward.saved, {.bias_dtype = dy.dtype}, state);
      if (state.scales) {
        state.scales->update_forward(ctx, chosen);
        state.scales->update_backward(ctx, chosen);
      }

      EXPECT_TRUE(identical(layer.forward(x), forward.output));
      const Gradients gradients = layer.backward(dy);
      EXPECT_TRUE(identical(gradients, backward));
      EXPECT_EQ(gradients.input.value().shape, x.shape);
      EXPECT_EQ(gradients.weight.value().shape, layer.weight().shape);
      scaled(layer.weight(), 0.7F);
    }
  }
}

TEST_F(LinearLayer, DelayedScalesComeFromTheStepBefore) {
  // Under the first step's scale of 1, these saturate and flush to zero.
  const Tensor huge_x = scaled(random_tensor(x.shape), 1e6F);
  const Tensor tiny_dy = scaled(random_tensor(dy.shape), 1e-9F);
  Linear delayed(ctx, kIn, kOut, recipe("fp8_delayed"));
  Linear current(ctx, kIn, kOut, recipe("fp8"));
  const Tensor output = current.forward(huge_x);
  const Gradients gradients = current.backward(tiny_dy);

  EXPECT_FALSE(identical(delayed.forward(huge_x), output));
  EXPECT_EQ(*amax(ctx, delayed.backward(tiny_dy).input.value()).as<float>(), 0);

  EXPECT_TRUE(identical(delayed.forward(huge_x), output));
  EXPECT_TRUE(identical(delayed.backward(tiny_dy), gradients));
}

TEST_F(LinearLayer, EvaluationLeavesTrainingAlone) {
  const Tensor other = scaled(random_tensor({5, kIn}), 1000);
  for (const std::string_view name : recipe_names()) {
    SCOPED_TRACE(name);
    Linear evaluated(ctx, kIn, kOut, recipe(name));
    Linear undisturbed(ctx, kIn, kOut, recipe(name));
    for (int step = 0; step < 3; ++step) {
      const Tensor preview = evaluated.evaluate(x);
      (void)evaluated.evaluate(other);
      const Tensor output = evaluated.forward(x);
      (void)evaluated.evaluate(other);
      EXPECT_TRUE(identical(output, preview));
      EXPECT_TRUE(identical(output, undisturbed.forward(x)));
      EXPECT_TRUE(identical(evaluated.backward(dy), undisturbed.backward(dy)));
    }
  }
}

TEST_F(LinearLayer, EachStepRoundsWithFreshRandomBits) {
  Linear layer(ctx, kIn, kOut, recipe("nvfp4"));
  layer.forward(x);
  const Gradients first = layer.backward(dy);
  layer.forward(x);
  EXPECT_FALSE(identical(layer.backward(dy), first));
}

TEST_F(LinearLayer, TheSeedChoosesTheWeights) {
  const auto weight = [&](std::uint64_t seed) { return Linear(ctx, kIn, kOut, recipe("fp8"), seed).weight(); };
  EXPECT_TRUE(identical(weight(1), weight(1)));
  EXPECT_FALSE(identical(weight(1), weight(2)));
}

}  // namespace
}  // namespace nybble::test
