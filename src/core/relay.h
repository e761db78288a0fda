// All the arithmetic of collectives, as one operation: decode some messages, reduce them, and encode the result.
#pragma once

#include "core/dispatch.h"
#include "core/matrix.h"
#include "nybble/communicator.h"

namespace nybble {

/// Tensors are cut only on multiples of this many elements. It is a multiple of every block, and a row to the random
/// bits of stochastic rounding, so how a tensor is cut changes no bit.
inline constexpr Index kFrame = 4096;

/// How a run of elements lies in memory. Under a scheme that is its codes, its scales and then any global scale.
struct Wire {
  DType dtype = DType::kFloat32;   ///< of the elements, or under a scheme of the values that it stands for
  std::optional<Format> format;    ///< of elements that are codes
  const Scheme* scheme = nullptr;  ///< with blocks and scopes that make sense for a single row

  [[nodiscard]] Wire plain() const { return {dtype, format}; }

  /// Whether a scale depends on the amax of the whole tensor.
  [[nodiscard]] bool is_wide() const { return scheme != nullptr && (has_one_scale() || has_global()); }
  [[nodiscard]] bool has_one_scale() const { return scheme->block.along == Block::kWhole; }
  [[nodiscard]] bool has_global() const { return scheme->global_scope != GlobalScope::kNone; }
  [[nodiscard]] GlobalForm global_form() const {
    return scheme->rule == ScaleRule::kNvfp4 ? GlobalForm::kAmax : GlobalForm::kMultiplier;
  }

  /// The number of codes behind `count` elements.
  [[nodiscard]] Index padded(Index count) const { return scheme->hadamard ? round_up(count, 16) : count; }
  [[nodiscard]] Index code_bytes(Index count) const {
    return scheme->format == Format::kE2M1 ? ceil_div(padded(count), 2) : padded(count);
  }
  [[nodiscard]] Index scale_bytes() const { return scheme->scale_format ? 1 : 4; }
  [[nodiscard]] Index scales_offset(Index count) const { return round_up(code_bytes(count), 16); }
  [[nodiscard]] Index global_offset(Index count) const {
    const Index blocks = has_one_scale() ? 1 : ceil_div(count, scheme->block.along);
    return scales_offset(count) + round_up(blocks * scale_bytes(), 4);
  }

  [[nodiscard]] Index bytes(Index count) const {
    return scheme == nullptr || count == 0 ? count * size_of(dtype) : global_offset(count) + (has_global() ? 4 : 0);
  }

  bool operator==(const Wire&) const = default;
};

struct Reduction {
  ReduceOp op = ReduceOp::kSum;
  bool in_float16 = false;
};

struct Relay {
  Index count = 0;
  Wire from;
  std::span<const std::byte* const> sources;  ///< reduced in this order
  Reduction reduction;

  /// Each of the three results is optional. One may lie exactly on a source of its own kind.
  Wire to;
  std::byte* message = nullptr;
  std::byte* values = nullptr;  ///< what a reader of the message would get, as `to.plain()`
  float* measured = nullptr;    ///< raised to the amax of the reduction
  bool measures_hadamard = false;

  DType source_dtype = DType::kFloat32;  ///< what the scale rule takes its input for
  const float* amax = nullptr;           ///< if `to.is_wide()`
  std::uint64_t seed = 0;
  Index first_frame = 0;

  /// Whether the reduction is just its one source.
  [[nodiscard]] bool passes_through() const { return sources.size() == 1 && !reduction.in_float16; }
  [[nodiscard]] bool is_copy() const {
    return passes_through() && from == to && to.scheme == nullptr && measured == nullptr;
  }
};

/// `work.count` is not 0.
NYBBLE_BACKEND_FUNCTION(void, relay, const Relay& work);

}  // namespace nybble
