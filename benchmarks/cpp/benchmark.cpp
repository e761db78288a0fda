// Times the C++ API:  nybble_benchmark [RECIPE TOKENS IN OUT]
// By default, every recipe on a small shape, which shows the cost of a call, and on a large one.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "nybble/nybble.h"

namespace nybble {
namespace {

/// The median of several runs.
template <class Work>
double seconds_for(const Work& work) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t kLeastRuns = 5;
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(20);
  std::vector<std::chrono::duration<double>> runs;
  while (runs.size() < kLeastRuns || Clock::now() < deadline) {
    const Clock::time_point start = Clock::now();
    work();
    runs.emplace_back(Clock::now() - start);
  }
  std::ranges::sort(runs);
  return runs[runs.size() / 2].count();
}

Tensor random_bfloat16(const Shape& shape, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  std::normal_distribution<float> normal;
  const Tensor x = Context{}.empty(shape, DType::kBFloat16);
  std::generate_n(x.as<numerics::u16>(), x.count(), [&] { return numerics::to_bfloat16(normal(random)); });
  return x;
}

void print_table(std::span<const std::string_view> recipes, int tokens, int in_features, int out_features) {
  const Context ctx;
  const Tensor x = random_bfloat16({tokens, in_features}, 1);
  const Tensor dy = random_bfloat16({tokens, out_features}, 2);
  const double elements = static_cast<double>(x.count());
  const double flops = 2 * elements * out_features;

  std::printf("\n%d tokens, %d -> %d features\n", tokens, in_features, out_features);
  std::puts("| Recipe | Quantize the input, us | Gelem/s | linear, us | GFLOP/s | Both passes, us | GFLOP/s |");
  std::puts("|---|---|---|---|---|---|---|");
  for (const std::string_view name : recipes) {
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
    std::printf("| %-11s | %.2f | %.2f | %.2f | %.1f | %.2f | %.1f |\n", std::string(name).c_str(), cast * 1e6,
                elements / cast * 1e-9, product * 1e6, flops / product * 1e-9, step * 1e6, 3 * flops / step * 1e-9);
  }
}

}  // namespace
}  // namespace nybble

int main(int argc, char** argv) {
  std::printf("nybble on %s with %d threads, bfloat16 activations\n", std::string(nybble::cpu::target()).c_str(),
              nybble::cpu::default_threads());
  if (argc == 5) {
    const std::string_view recipe = argv[1];
    nybble::print_table({&recipe, 1}, std::stoi(argv[2]), std::stoi(argv[3]), std::stoi(argv[4]));
  } else if (argc == 1) {
    nybble::print_table(nybble::recipe_names(), 4, 32, 32);
    nybble::print_table(nybble::recipe_names(), 2048, 768, 3072);
  } else {
    std::puts("usage: nybble_benchmark [RECIPE TOKENS IN OUT]");
    return 2;
  }
}
