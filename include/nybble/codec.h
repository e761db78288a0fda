// Element-by-element casts, with no scale.
#pragma once

#include "nybble/context.h"
#include "nybble/numerics/codec.h"

namespace nybble {

struct EncodeOptions {
  /// Whether a finite value past the format's range becomes its largest value, or else its Inf or NaN.
  bool saturate = true;
  /// E8M0 only. Other formats round to nearest, ties to even.
  ExponentRounding exponent_rounding = ExponentRounding::kUp;
};

/// One uint8 code for each element of `x`. NaN and Inf become the format's own; throws ValueError if it has none.
NYBBLE_API Tensor encode(const Context& ctx, const TensorView& x, Format format, const EncodeOptions& options = {});

/// The float32 value of each uint8 code. Throws ValueError for a code with more bits than the format has.
NYBBLE_API Tensor decode(const Context& ctx, const TensorView& codes, Format format);

}  // namespace nybble
