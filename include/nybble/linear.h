// A linear layer under a recipe: its two passes as pure functions, and a class that holds the state between them.
#pragma once

#include <random>

#include "nybble/quantize.h"
#include "nybble/recipe.h"

namespace nybble {

/// The state of delayed scaling for one layer. Rows are the input, the weight and the output gradient.
struct NYBBLE_API LayerScales {
  TensorView multipliers;             ///< float32 [3]
  std::optional<TensorView> history;  ///< float32 [3, history length]; leave it out to record no amax

  /// Update the first two rows once the forward passes of a step are done, and the third after its backward passes.
  void update_forward(const Context& ctx, const Recipe& recipe) const;
  void update_backward(const Context& ctx, const Recipe& recipe) const;
};

/// Updates the rows of many layers at once: the first two, and with `after_backward` the third too.
NYBBLE_API void update_scales(const Context& ctx, const Recipe& recipe, std::span<const LayerScales> layers,
                              bool after_backward);

/// What a pass needs besides its tensors.
struct PassState {
  std::uint64_t seed = 0;                 ///< of stochastic rounding; give each pass its own
  std::optional<LayerScales> scales;      ///< required by a recipe with delayed scaling
  std::optional<TensorView> seed_offset;  ///< as in QuantizeOptions
};

struct ForwardOptions {
  std::optional<TensorView> bias;
  std::optional<DType> out_dtype;  ///< by default the input's
  bool needs_input_grad = true;
  bool needs_weight_grad = true;
  /// From `quantize_weight`, to quantize once for several micro-batches.
  const QuantizedPair* quantized_weight = nullptr;
};

/// All that the backward pass needs: column-wise copies, each present only if a gradient depends on it.
struct SavedOperands {
  std::optional<QuantizedTensor> input;  ///< [tokens, K]
  std::optional<QuantizedTensor> weight;
};

struct ForwardResult {
  Tensor output;
  SavedOperands saved;
};

struct BackwardOptions {
  std::optional<DType> input_dtype;  ///< of its gradient; by default that of the output's gradient
  std::optional<DType> weight_dtype;
  std::optional<DType> bias_dtype;  ///< set it to get the bias gradient
  /// Lays the weight gradient out column by column, to match a weight that is stored so.
  bool column_major_weight_grad = false;
};

struct Gradients {
  std::optional<Tensor> input;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
};

NYBBLE_API QuantizedPair quantize_weight(const Context& ctx, const Recipe& recipe, const TensorView& weight,
                                         const PassState& state = {});

/// `input @ weight.T + bias` for an input of shape [..., K] and a weight of shape [N, K].
NYBBLE_API ForwardResult linear_forward(const Context& ctx, const Recipe& recipe, const TensorView& input,
                                        const TensorView& weight, const ForwardOptions& options = {},
                                        const PassState& state = {});

NYBBLE_API Gradients linear_backward(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                                     const SavedOperands& saved, const BackwardOptions& options = {},
                                     const PassState& state = {});

/// A layer for programs without an autograd engine. The caller owns the optimizer and updates `weight()` and `bias()`.
class NYBBLE_API Linear {
 public:
  /// Float32 parameters: normal weights with a standard deviation of 0.023, and a zero bias.
  Linear(const Context& ctx, std::int64_t in_features, std::int64_t out_features, const Recipe& recipe,
         std::uint64_t seed = 0);

  /// Keeps the quantized input and weight for one call of `backward`.
  Tensor forward(const TensorView& input);
  /// Throws ValueError unless a forward pass came before it.
  Gradients backward(const TensorView& grad_output);
  /// A forward pass that keeps nothing and leaves the scales alone.
  [[nodiscard]] Tensor evaluate(const TensorView& input) const;

  [[nodiscard]] const Tensor& weight() const { return weight_; }
  [[nodiscard]] const Tensor& bias() const { return bias_; }

 private:
  [[nodiscard]] PassState state(std::uint64_t seed, bool recording) const;

  Context ctx_;
  Recipe recipe_;
  std::mt19937_64 random_;
  Tensor weight_;
  Tensor bias_;
  Tensor multipliers_;
  Tensor history_;
  std::optional<SavedOperands> saved_;
};

}  // namespace nybble
