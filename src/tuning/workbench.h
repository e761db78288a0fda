// A problem made real: random operands and outputs that belong to nobody else.
#pragma once

#include "core/arithmetic.h"
#include "nybble/tuning.h"

namespace nybble::tuning {

class Workbench {
 public:
  /// Throws ValueError if the problem would not fit this machine's memory.
  Workbench(const Context& ctx, const GemmProblem& problem, Index rotating_bytes);

  [[nodiscard]] Explanation explain() const;
  /// Seconds for each of `calls` calls.
  double time(std::string_view solution, Index calls);
  /// Runs once, on poisoned outputs, and brings them to the host: first the result, in values.
  std::vector<Tensor> outputs_of(std::string_view solution);
  /// The largest difference from float64 on sampled elements, over the largest element.
  [[nodiscard]] double error_of(const TensorView& result) const;

 private:
  struct Input {
    Tensor plain;
    std::optional<QuantizedTensor> quantized;
    bool transposed = false;

    [[nodiscard]] Operand operand() const;
  };
  struct Sample {
    Index index;
    double value;
  };

  [[nodiscard]] Input make_input(const OperandType& type, Shape shape, bool is_b) const;
  void make_epilogue();
  void take_samples();
  std::optional<QuantizedTensor> run(std::string_view solution, const Input& b);

  Context ctx_;
  GemmProblem problem_;
  std::vector<Index> group_sizes_;
  Input a_;
  std::vector<Input> bs_;
  std::size_t turn_ = 0;
  MatmulOptions options_;
  std::vector<Tensor> kept_;
  Tensor marker_;
  std::vector<Sample> samples_;
};

}  // namespace nybble::tuning
