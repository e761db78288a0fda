// A linear layer under a recipe: its two passes as pure functions, and a class that holds the state between them.
#pragma once

#include <random>
#include <variant>
#include <vector>

#include "nybble/activation.h"
#include "nybble/norm.h"
#include "nybble/recipe.h"

namespace nybble {

/// The state of delayed scaling for one layer. Rows are the input, the weight and the output gradient, and a
/// grouped layer has these three for each expert in turn.
struct NYBBLE_API LayerScales {
  TensorView multipliers;             ///< float32 [rows]
  std::optional<TensorView> history;  ///< float32 [rows, history length]; leave it out to record no amax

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

/// What a layer makes of its input before the product. The result is quantized as it is made, and has the bits that
/// the operation and a plain layer give one after the other.
using Producer = std::variant<std::monostate, Norm, Nonlinearity>;

struct ForwardOptions {
  std::optional<TensorView> bias;  ///< [N], or in a grouped layer [experts, N]
  std::optional<DType> out_dtype;  ///< by default the input's; a norm's result is rounded to it too
  bool needs_input_grad = true;
  bool needs_weight_grad = true;
  /// From `quantize_weight`, to quantize once for several micro-batches: one pair, or an array with one for each
  /// expert. Only the shape of the weight itself is then read.
  const QuantizedPair* quantized_weight = nullptr;
  Producer producer;  ///< a norm needs a layer with one expert
};

/// All that the backward pass needs: column-wise copies, each present only if a gradient depends on it.
struct SavedOperands {
  std::optional<QuantizedTensor> input;  ///< [tokens, K]
  std::optional<QuantizedTensor> weight;
};

struct ForwardResult {
  Tensor output;
  SavedOperands saved;
  std::optional<Tensor> statistics;  ///< of a norm, for its backward pass
};

struct GroupedForwardResult {
  Tensor output;
  std::vector<SavedOperands> saved;
  std::optional<Tensor> statistics;
};

/// An activation of a layer's output. Its backward pass quantizes the gradient that it makes, and sums the bias's.
struct ActivatedOutput {
  Nonlinearity nonlinearity;
  TensorView output;  ///< of the layer
};

/// The norm that produced a layer's input, with the arguments of `norm_backward`.
struct NormedInput {
  Norm norm;
  TensorView input;
  TensorView statistics;
  NormBackwardOptions options;
};

enum class WeightGradients : std::uint8_t {
  kSeparate,  ///< a matrix for each expert
  kStacked,   ///< one tensor, [experts, N, K]
  kDeferred   ///< none, but the operand that `weight_gradients` needs
};

struct BackwardOptions {
  /// Of the gradient of what was quantized; by default that of the output's gradient.
  std::optional<DType> input_dtype;
  std::optional<DType> weight_dtype;
  std::optional<DType> bias_dtype;  ///< set it to get the bias gradient
  /// Lays the weight gradient out column by column, to match a weight that is stored so.
  bool column_major_weight_grad = false;
  WeightGradients weight_gradients = WeightGradients::kSeparate;
  /// With this, `grad_output` is the gradient of the activation's result. So where a Nonlinearity produces the input of
  /// a second layer, that layer's input gradient comes here as it is.
  std::optional<ActivatedOutput> activation;
  std::optional<NormedInput> norm;  ///< with this, the input's gradient goes on through the norm
};

struct Gradients {
  std::optional<Tensor> input;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<Tensor> norm_weight;
  std::optional<Tensor> norm_bias;
  std::optional<QuantizedTensor> deferred;  ///< the output's gradient by columns
};

/// A vector is empty where the member of `Gradients` would be absent.
struct GroupedGradients {
  std::optional<Tensor> input;
  std::vector<Tensor> weights;
  std::vector<Tensor> biases;
  std::optional<Tensor> norm_weight;
  std::optional<Tensor> norm_bias;
  std::vector<QuantizedTensor> deferred;
};

NYBBLE_API QuantizedPair quantize_weight(const Context& ctx, const Recipe& recipe, const TensorView& weight,
                                         const PassState& state = {});

/// `input @ weight.T + bias` for an input of shape [..., K] and a weight of shape [N, K].
NYBBLE_API ForwardResult linear_forward(const Context& ctx, const Recipe& recipe, const TensorView& input,
                                        const TensorView& weight, const ForwardOptions& options = {},
                                        const PassState& state = {});

/// What `linear_forward` would have saved, for a caller that still has the arguments and did not ask it to. `state`
/// needs the seed and the multipliers of that pass, and no history. An argument whose copy is not needed is not read.
NYBBLE_API SavedOperands remake_saved(const Context& ctx, const Recipe& recipe, const TensorView& input,
                                      const TensorView& weight, const ForwardOptions& options,
                                      const PassState& state = {});

NYBBLE_API Gradients linear_backward(const Context& ctx, const Recipe& recipe, const TensorView& grad_output,
                                     const SavedOperands& saved, const BackwardOptions& options = {},
                                     const PassState& state = {});

/// A layer of experts: `weights[0]` multiplies the first `tokens[0]` rows of the input, `weights[1]` the next
/// `tokens[1]`, and so on. Each expert has its own scales, and gives what a layer of its own would.
NYBBLE_API GroupedForwardResult grouped_linear_forward(const Context& ctx, const Recipe& recipe,
                                                       const TensorView& input, std::span<const std::int64_t> tokens,
                                                       std::span<const TensorView> weights,
                                                       const ForwardOptions& options = {}, const PassState& state = {});

/// An expert without tokens gets gradients of 0.
NYBBLE_API GroupedGradients grouped_linear_backward(const Context& ctx, const Recipe& recipe,
                                                    const TensorView& grad_output, std::span<const std::int64_t> tokens,
                                                    std::span<const SavedOperands> saved,
                                                    const BackwardOptions& options = {}, const PassState& state = {});

/// `out = grad_output.T @ input`, or with `accumulate` `out += ...`. `out` is stored row by row or column by column.
struct WeightGradient {
  Operand grad_output;  ///< [tokens, N]: `Gradients::deferred`, or plain
  Operand input;        ///< [tokens, K]: `SavedOperands::input`, or plain
  TensorView out;
  bool accumulate = false;
};

NYBBLE_API void weight_gradients(const Context& ctx, std::span<const WeightGradient> gradients,
                                 NarrowCores narrow_cores = NarrowCores::kAuto);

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
