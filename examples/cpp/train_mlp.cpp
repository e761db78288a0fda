// Trains a two-layer perceptron in FP8 or FP4, with no Python.  Usage: train_mlp [recipe]
#include <nybble/nybble.h>

#include <cstdio>
#include <random>
#include <span>

namespace {

constexpr std::int64_t kBatch = 128;
constexpr std::int64_t kInputs = 32;
constexpr std::int64_t kHidden = 128;
constexpr std::int64_t kOutputs = kInputs / 2;
constexpr int kSteps = 400;
constexpr float kLearningRate = 1.0F;

std::span<float> values(const nybble::TensorView& x) { return {x.as<float>(), static_cast<std::size_t>(x.count())}; }

/// Replaces `y` with the gradient of its mean squared error, and returns that error. The target is the larger of each
/// pair of inputs, which no linear model can learn.
float loss_and_gradient(std::span<const float> x, std::span<float> y) {
  float loss = 0;
  for (std::size_t i = 0; i < y.size(); ++i) {
    const float error = y[i] - std::max(x[2 * i], x[2 * i + 1]);
    loss += error * error;
    y[i] = 2 * error / static_cast<float>(y.size());
  }
  return loss / static_cast<float>(y.size());
}

void descend(std::span<float> parameter, std::span<const float> gradient) {
  for (std::size_t i = 0; i < parameter.size(); ++i) {
    parameter[i] -= kLearningRate * gradient[i];
  }
}

/// Runs a layer's backward pass, updates its parameters and returns the gradient of its input.
nybble::Tensor learn(nybble::Linear& layer, const nybble::TensorView& grad_output) {
  const nybble::Gradients gradients = layer.backward(grad_output);
  // NOLINTBEGIN(bugprone-unchecked-optional-access): Linear gives all three.
  descend(values(layer.weight()), values(*gradients.weight));
  descend(values(layer.bias()), values(*gradients.bias));
  return *gradients.input;
  // NOLINTEND(bugprone-unchecked-optional-access)
}

/// Returns the loss of the last batch. Every batch is new, so that is a held-out loss.
float train(const nybble::Recipe& recipe, std::uint64_t seed) {
  const nybble::Context ctx;
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  nybble::Linear first(ctx, kInputs, kHidden, recipe, random());
  nybble::Linear second(ctx, kHidden, kOutputs, recipe, random());
  const nybble::Tensor x = ctx.empty({kBatch, kInputs}, nybble::DType::kFloat32);

  float loss = 0;
  for (int step = 0; step <= kSteps; ++step) {
    std::ranges::generate(values(x), [&] { return normal(random); });
    const nybble::Tensor hidden = first.forward(x);
    for (float& value : values(hidden)) {
      value = std::max(value, 0.0F);
    }
    const nybble::Tensor y = second.forward(hidden);
    loss = loss_and_gradient(values(x), values(y));

    const nybble::Tensor grad_hidden = learn(second, y);
    std::ranges::transform(values(grad_hidden), values(hidden), grad_hidden.as<float>(),
                           [](float gradient, float activation) { return activation > 0 ? gradient : 0; });
    learn(first, grad_hidden);
    if (step % 50 == 0) {
      std::printf("step %3d  loss %.4f\n", step, loss);
    }
  }
  return loss;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr float kBestLinearLoss = 0.18F;  // 1/2 - 1/pi
  try {
    const float loss = train(nybble::recipe(argc > 1 ? argv[1] : "nvfp4"), /*seed=*/0);
    const bool learned = loss < 0.75F * kBestLinearLoss;  // by more than the noise of one batch
    std::printf("%s: no linear model gets below %.2f\n", learned ? "Learned" : "Did not learn", kBestLinearLoss);
    return learned ? 0 : 1;
  } catch (const nybble::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
