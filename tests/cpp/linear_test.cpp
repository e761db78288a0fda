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

TEST_F(LinearLayer, AProducerGivesTheBitsOfItsOwnOperation) {
  const Recipe chosen = recipe("mxfp8");
  const Tensor weight = random_tensor({kOut, kIn}, DType::kFloat32, 3);
  const Tensor gamma = random_tensor({kIn}, DType::kFloat32, 4);
  const Norm norm{.kind = NormKind::kRms, .weight = gamma};
  const Nonlinearity silu{.activation = Activation::kSilu};
  const NormResult normed = norm_forward(ctx, x, norm);
  const ForwardResult plain = linear_forward(ctx, chosen, normed.outputs.plain.value(), weight);
  const Tensor through_silu = activation_backward(ctx, dy, plain.output, silu).plain.value();
  Gradients expected = linear_backward(ctx, chosen, through_silu, plain.saved, {.bias_dtype = dy.dtype});
  expected.input = norm_backward(ctx, expected.input.value(), x, normed.statistics, norm).input;

  const ForwardResult fused = linear_forward(ctx, chosen, x, weight, {.producer = norm});
  const BackwardOptions options{.bias_dtype = dy.dtype,
                                .activation = ActivatedOutput{silu, fused.output},
                                .norm = NormedInput{norm, x, fused.statistics.value()}};

  EXPECT_TRUE(identical(fused.output, plain.output));
  EXPECT_TRUE(identical(linear_backward(ctx, chosen, dy, fused.saved, options), expected));
  const SavedOperands remade = remake_saved(ctx, chosen, x, weight, {.producer = norm});
  EXPECT_TRUE(identical(linear_backward(ctx, chosen, dy, remade, options), expected));
}

TEST_F(LinearLayer, ADeferredWeightGradientIsTheSame) {
  const Recipe chosen = recipe("nvfp4");
  const ForwardResult forward = linear_forward(ctx, chosen, x, random_tensor({kOut, kIn}));
  const Gradients deferred =
      linear_backward(ctx, chosen, dy, forward.saved, {.weight_gradients = WeightGradients::kDeferred});
  const Tensor out = ctx.empty({kOut, kIn}, DType::kFloat32);

  weight_gradients(ctx, std::array{WeightGradient{deferred.deferred.value(), forward.saved.input.value(), out}});

  EXPECT_FALSE(deferred.weight);
  EXPECT_TRUE(identical(out, linear_backward(ctx, chosen, dy, forward.saved).weight.value()));
}

TEST_F(LinearLayer, GroupsMustFitTheirTensors) {
  const Tensor weight = random_tensor({kOut, kIn});
  const std::array<TensorView, 2> weights = {weight, weight};
  const auto forward = [&](std::vector<Index> tokens, const ForwardOptions& options = {}) {
    return grouped_linear_forward(ctx, recipe("fp8"), x, tokens, weights, options);
  };
  EXPECT_THROW(forward({9, 8}), ShapeError);
  EXPECT_THROW(forward({19, -1}), ValueError);
  EXPECT_THROW(forward({18}), ShapeError);
  EXPECT_THROW(forward({9, 9}, {.bias = weight.transposed()[0]}), ShapeError);
  EXPECT_THROW(forward({9, 9}, {.producer = Norm{}}), ValueError);
  EXPECT_THROW(grouped_linear_backward(ctx, recipe("fp8"), dy, std::array<Index, 2>{8, 10}, forward({9, 9}).saved),
               ShapeError);
}

TEST_F(LinearLayer, TheSeedChoosesTheWeights) {
  const auto weight = [&](std::uint64_t seed) { return Linear(ctx, kIn, kOut, recipe("fp8"), seed).weight(); };
  EXPECT_TRUE(identical(weight(1), weight(1)));
  EXPECT_FALSE(identical(weight(1), weight(2)));
}

}  // namespace
}  // namespace nybble::test
