// The once-a-step update of delayed scaling. The casts themselves are `quantize` with a `DelayedScale`.
#pragma once

#include "nybble/context.h"
#include "nybble/scheme.h"

namespace nybble {

enum class AmaxAlgorithm : std::uint8_t { kMax, kMostRecent };

struct NYBBLE_API DelayedScaling {
  static constexpr int kMaxHistoryLength = 1 << 20;

  int history_length = 1024;
  AmaxAlgorithm algorithm = AmaxAlgorithm::kMax;
  int margin = 0;  ///< headroom, in powers of two

  void validate() const;
  bool operator==(const DelayedScaling&) const = default;
};

/// Rolls `history` and sets `multiplier` from it, in place. Entry 0 of the history is this step's amax. A step whose
/// amax is 0, Inf or NaN is dropped. A new tensor starts with a history of zeros and a multiplier of 1.
NYBBLE_API void update_delayed_scale(const Context& ctx, const TensorView& history, const TensorView& multiplier,
                                     Format format, const DelayedScaling& settings);

struct DelayedUpdate {
  TensorView history;
  TensorView multiplier;
  Format format;
};

/// The same for many tensors, in one launch on a GPU.
NYBBLE_API void update_delayed_scales(const Context& ctx, std::span<const DelayedUpdate> updates,
                                      const DelayedScaling& settings);

}  // namespace nybble
