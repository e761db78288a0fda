// Rotary position embeddings.
#pragma once

#include <optional>

#include "nybble/context.h"

namespace nybble {

struct RopeOptions {
  /// Whether the first two dimensions are [sequence, batch], or else [batch, sequence].
  bool sequence_first = true;
  /// Whether a pair is channels 2k and 2k + 1, or else k and k + r/2.
  bool interleaved = false;
  /// Applies the transpose, which takes the gradient of the result to that of `x`.
  bool backward = false;
  /// On the device: a position for each token, row-major over the first two dimensions, in place of its index along
  /// the sequence. A token with a negative one is copied unturned.
  std::optional<std::span<const std::int32_t>> positions;
};

/// Turns each pair (u, v) of the first r channels into (u cos - v sin, v cos + u sin), in float32, and copies the rest.
/// `x` is [tokens, tokens, heads, channels], where the heads may take two dimensions. `angles` is float32
/// [positions, r], and each channel of a pair uses its own angle. Takes any strides.
/// A position past the end of `angles` throws ValueError. If a GPU finds it in `positions`, that token comes out NaN.
NYBBLE_API Tensor rope(const Context& ctx, const TensorView& x, const TensorView& angles,
                       const RopeOptions& options = {});

/// The same into `out`, which has contiguous channels and does not overlap `x`. It may be part of a wider tensor.
NYBBLE_API void rope(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options,
                     const TensorView& out);

}  // namespace nybble
