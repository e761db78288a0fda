#pragma once

#include "core/dispatch.h"
#include "core/matrix.h"
#include "nybble/cross_entropy.h"

namespace nybble {

struct CrossEntropyJob {
  /// Contiguous rows, in runs of `logits.rows` that start `outer_stride` elements apart. So a batch of sequences with
  /// their last tokens cut off needs no copy.
  Matrix logits;
  Index outer_stride = 0;
  CrossEntropyTargets targets;
  float* losses = nullptr;  ///< one a token; in the backward pass, the gradient of those or of their mean
  float* mean = nullptr;    ///< where the forward pass is to leave one
  float* normalizers = nullptr;
  Matrix grad_logits;  ///< contiguous; with no data in the forward pass

  [[nodiscard]] Index tokens() const { return std::ssize(targets.classes); }
  [[nodiscard]] Index normalizer_count() const { return 2 * tokens() + (targets.mean ? 1 : 0); }
  [[nodiscard]] bool is_backward() const { return grad_logits.data != nullptr; }
  [[nodiscard]] const std::byte* row(Index token) const {
    return logits.at(token % logits.rows, token / logits.rows * outer_stride);
  }
};

NYBBLE_BACKEND_FUNCTION(void, cross_entropy_pass, const CrossEntropyJob& job);

}  // namespace nybble
