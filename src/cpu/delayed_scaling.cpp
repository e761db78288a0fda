#include <algorithm>

#include "core/backend.h"
#include "cpu/parallel.h"

namespace nybble::cpu {
namespace {

void update(const TensorView& history, const TensorView& multiplier, float target, AmaxAlgorithm algorithm) {
  const std::span amaxes(history.as<float>(), history.count());
  const float newest = amaxes[0];
  if (numerics::magnitude_bits(newest) == 0 || !numerics::is_finite(newest)) {
    amaxes[0] = 0;
    return;
  }
  int largest = 0;  // signed, because baseline x86 vectorises that
  for (const float amax : amaxes.first(algorithm == AmaxAlgorithm::kMax ? amaxes.size() : 1)) {
    largest = std::max(largest, static_cast<int>(numerics::magnitude_bits(amax)));
  }
  std::shift_left(amaxes.begin(), amaxes.end(), 1);
  amaxes.back() = newest;
  amaxes.front() = 0;
  float& value = *multiplier.as<float>();
  value = numerics::next_multiplier(value, numerics::from_bits(largest), target);
}

}  // namespace

void update_delayed_scales(const Context& /*ctx*/, std::span<const DelayedUpdate> updates,
                           const DelayedScaling& settings) {
  const DefaultFloatMode mode;
  for (const DelayedUpdate& one : updates) {
    update(one.history, one.multiplier, delayed_target(one.format, settings), settings.algorithm);
  }
}

}  // namespace nybble::cpu
