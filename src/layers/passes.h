// What the two passes of a linear layer share. A dense layer is a grouped one with one expert.
#pragma once

#include "core/tasks.h"
#include "nybble/linear.h"

namespace nybble::layers {

enum Role : std::uint8_t { kInput, kWeight, kGradient };
inline constexpr int kRoles = 3;

/// How one expert's operand is quantized: with its own scale, and random bits of its own.
QuantizeOptions quantize_options(const Recipe& recipe, Role role, std::size_t expert, const PassState& state);

/// Asks for the chosen copies of one expert's operand, and for nothing plain.
OutputRequest request_for(const Recipe& recipe, Role role, std::size_t expert, const PassState& state, bool rowwise,
                          bool columnwise);

/// The experts from `first` to before `last`, whose products run as one job.
class Batch {
 public:
  Batch(std::span<const std::int64_t> tokens, std::size_t first, std::size_t last)
      : tokens_(tokens), first_(first), last_(last) {}

  [[nodiscard]] std::size_t size() const { return last_ - first_; }
  [[nodiscard]] std::size_t expert(std::size_t index) const { return first_ + index; }
  [[nodiscard]] TensorView rows(const TensorView& matrix, std::size_t index) const;

  /// An empty vector with room for an entry an expert. For one expert it takes nothing from the heap.
  template <class T>
  [[nodiscard]] std::pmr::vector<T> vector() {
    std::pmr::vector<T> values(&memory_);
    values.reserve(size());
    return values;
  }

 private:
  std::span<const std::int64_t> tokens_;
  std::size_t first_;
  std::size_t last_;
  std::array<std::byte, 8192> stack_;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::pmr::monotonic_buffer_resource memory_{stack_.data(), stack_.size()};
};

/// Throws unless `tokens` add up to the rows of `x`, the argument called `name`.
void check_tokens(const char* name, const TensorView& x, std::span<const std::int64_t> tokens);

/// Calls `body(ctx, batch)` until it has had every expert. `weight_size` counts the elements of one's weight.
template <class Body>
void for_each_batch(const Context& ctx, std::span<const std::int64_t> tokens, std::int64_t weight_size,
                    const Body& body) {
  const auto run = [&](const Context& own, std::size_t first, std::size_t last) {
    Batch batch(tokens, first, last);
    body(own, batch);
  };
  if (tokens.size() == 1) {
    run(ctx, 0, 1);
    return;
  }
  // Quantizing and packing a weight cost about what 64 tokens do, and an expert's calls what a small weight does.
  std::vector<double> multiply_adds;
  multiply_adds.reserve(tokens.size());
  for (const std::int64_t count : tokens) {
    multiply_adds.push_back(static_cast<double>(count == 0 ? 16 : count + 64) *
                            static_cast<double>(weight_size + 8192));
  }
  backend::run_tasks(ctx, multiply_adds, run);
}

/// Gives a [tokens, features] result the leading dimensions of `like`.
Tensor unflatten(Tensor matrix, Shape like);

}  // namespace nybble::layers
