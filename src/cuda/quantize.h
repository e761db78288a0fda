// The plan of the GPU's one quantizer, whether its tiles come from memory or from a kernel that computes them.
#pragma once

#include <array>

#include "cuda/queue.h"
#include "cuda/views.h"
#include "nybble/quantize.h"

namespace nybble::cuda {

inline Index tile_count(const PlainView& x) { return ceil_div(x.rows, kTile) * ceil_div(x.cols, kTile); }

struct QuantizerPass {
  QuantizeConfig config;
  QuantizeConfig::Arguments arguments;
};

/// Runs the pass on values in memory.
void launch(const Queue& queue, const QuantizerPass& pass);

/// One or two outputs of one input that is not empty, and that may be a stack of matrices.
class Quantization {
 public:
  /// `x` needs no memory if a kernel computes the tiles.
  Quantization(const Queue& queue, const Matrix& x, std::span<const QuantizedTensor* const> outputs,
               const QuantizeOptions& options);

  [[nodiscard]] Index parts() const { return parts_; }
  [[nodiscard]] bool needs_measuring() const { return measure_.count != 0; }
  /// If all that `measuring` would do is raise the amax of the whole tensor, that word; and else null.
  [[nodiscard]] u32* tensor_amax() const;

  [[nodiscard]] QuantizerPass measuring(Index part = 0) const;
  [[nodiscard]] QuantizerPass casting(Index part = 0) const { return {cast_, arguments_of(part)}; }

 private:
  /// Where one output's amaxes lie in the scratch, and how far apart those of two matrices are.
  struct Amaxes {
    Index blocks_start = 0;
    Index blocks_step = 0;
    Index global_start = 0;
    Index global_step = 0;
  };

  void plan_output(int i, Index& words);
  [[nodiscard]] QuantizeConfig::Arguments arguments_of(Index part) const;

  const Queue& queue_;
  Matrix x_;
  std::span<const QuantizedTensor* const> outputs_;
  Index parts_ = 1;
  QuantizeConfig cast_{};
  QuantizeConfig measure_{};
  QuantizeConfig::Arguments shared_{};
  int first_measured_ = 0;
  std::array<Amaxes, 2> places_;
  Tensor amaxes_;  ///< or the calibrated scales
};

}  // namespace nybble::cuda
