// Times the C++ API under each recipe. The small shape shows the cost of a call, and the large one that of the kernels.
#include <chrono>
#include <cstdio>
#include <random>
#include <string>

#include "nybble/nybble.h"

namespace nybble {
namespace {

/// The shortest of several runs, since other programs can only add to it.
template <class Work>
double seconds_for(const Work& work) {
  using Clock = std::chrono::steady_clock;
  constexpr int kLeastRuns = 3;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(200);
  Clock::duration best = Clock::duration::max();
  for (int run = 0; run < kLeastRuns || Clock::now() < deadline; ++run) {
    const Clock::time_point start = Clock::now();
    work();
    best = std::min(best, Clock::now() - start);
  }
  return std::chrono::duration<double>(best).count();
}

Tensor random_bfloat16(const Shape& shape, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  const Tensor x = Context{}.empty(shape, DType::kBFloat16);
  std::generate_n(x.as<numerics::u16>(), x.count(), [&] { return numerics::to_bfloat16(normal(random)); });
  return x;
}

void print_table(int tokens, int in_features, int out_features) {
  const Context ctx;
  const Tensor x = random_bfloat16({tokens, in_features}, 1);
  const Tensor dy = random_bfloat16({tokens, out_features}, 2);
  const double elements = static_cast<double>(x.count());
  const double flops = 2 * elements * out_features;

  std::printf("\n%d tokens, %d -> %d features\n", tokens, in_features, out_features);
  std::printf("%-12s %21s %21s %21s\n", "", "quantize the input", "linear", "forward + backward");
  std::printf("%-12s %11s %9s %11s %9s %11s %9s\n", "recipe", "us", "Gelem/s", "us", "GFLOP/s", "us", "GFLOP/s");
  for (const std::string_view name : recipe_names()) {
    const Recipe chosen = recipe(name);
    Linear layer(ctx, in_features, out_features, chosen);
    const float multiplier = 1;
    QuantizeOptions options;
    if (chosen.delayed) {
      options.delayed = {.multiplier = TensorView(&multiplier, {1})};
    }
    const QuantizedTensor qx = quantize(ctx, x, chosen.input.rowwise);
    const QuantizedTensor qw = quantize(ctx, layer.weight(), chosen.weight.rowwise);

    const double cast = seconds_for([&] { quantize(ctx, x, chosen.input.rowwise, Axis::kRow, options); });
    const double product = seconds_for([&] { linear(ctx, qx, qw); });
    const double step = seconds_for([&] {
      layer.forward(x);
      layer.backward(dy);
    });
    std::printf("%-12s %11.2f %9.2f %11.2f %9.1f %11.2f %9.1f\n", std::string(name).c_str(), cast * 1e6,
                elements / cast * 1e-9, product * 1e6, flops / product * 1e-9, step * 1e6, 3 * flops / step * 1e-9);
  }
}

}  // namespace
}  // namespace nybble

int main() {
  std::printf("nybble on %s with %d threads, bfloat16 activations\n", std::string(nybble::cpu::target()).c_str(),
              nybble::cpu::default_threads());
  nybble::print_table(4, 32, 32);
  nybble::print_table(2048, 768, 3072);
}
