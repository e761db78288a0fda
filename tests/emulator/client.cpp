// A C++ user of the GPU back end, for tests that need a process of their own.
#include <dlfcn.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <string>
#include <vector>

#include "nybble/nybble.h"

namespace {

using namespace nybble;

long long compilations() {
  void* emulator = dlopen(std::getenv("NYBBLE_CUDA_LIBRARY"), RTLD_NOW);  // NOLINT(concurrency-mt-unsafe)
  return *reinterpret_cast<long long* (*)(const char*)>(dlsym(emulator, "emulator_counter"))("compilations");
}

int print_amax(const Context& gpu) {
  const std::vector<float> values = {1, -7, 3};
  const Tensor largest = to_host(gpu, amax(gpu, to_device(gpu, {values.data(), {3}})));
  std::cout << "amax " << *largest.as<float>() << ", compiled " << compilations() << "\n";
  return 0;
}

/// The weight gradient of the second step, whose scales come from the first.
std::vector<float> train(const Context& ctx) {
  std::vector<float> values(std::size_t{32} * 32);
  std::iota(values.begin(), values.end(), -500.0F);
  const Tensor x = to_device(ctx, {values.data(), {32, 32}});
  Linear layer(ctx, 32, 32, recipe("fp8_delayed"));
  for (int step = 0; step < 2; ++step) {
    layer.forward(x);
    const Tensor gradient = to_host(ctx, layer.backward(x).weight.value_or(Tensor{}));
    values.assign(gradient.as<float>(), gradient.as<float>() + gradient.count());
  }
  return values;
}

int compare_training(const Context& gpu) {
  const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-4F * std::abs(b); };
  return std::ranges::equal(train(gpu), train({}), close) ? 0 : 1;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    return 2;
  }
  try {
    cuda::StreamAllocator allocator(std::stoi(arguments[2]), nullptr);
    return std::string(arguments[1]) == "amax" ? print_amax(allocator.context())
                                               : compare_training(allocator.context());
  } catch (const Error& error) {
    std::cout << error.what() << "\n";
    return 1;
  }
}
