// What the two passes of a linear layer share. A dense layer is a grouped one with one expert.
#pragma once

#include "nybble/linear.h"

namespace nybble::layers {

enum Role : std::uint8_t { kInput, kWeight, kGradient };
inline constexpr int kRoles = 3;

/// How one expert's operand is quantized: with its own scale, and random bits of its own.
QuantizeOptions quantize_options(const Recipe& recipe, Role role, std::size_t expert, const PassState& state);

/// Asks for the chosen copies of one expert's operand, and for nothing plain.
OutputRequest request_for(const Recipe& recipe, Role role, std::size_t expert, const PassState& state, bool rowwise,
                          bool columnwise);

/// Shares out the rows of matrices among experts.
class ExpertRows {
 public:
  /// Throws unless `tokens` add up to the rows of `x`, the argument called `name`.
  ExpertRows(const char* name, const TensorView& x, std::span<const std::int64_t> tokens);

  [[nodiscard]] TensorView of(const TensorView& matrix, std::size_t expert) const;
  [[nodiscard]] std::int64_t total() const { return starts_.back(); }

 private:
  std::vector<std::int64_t> starts_;
};

/// Gives a [tokens, features] result the leading dimensions of `like`.
Tensor unflatten(Tensor matrix, Shape like);

}  // namespace nybble::layers
