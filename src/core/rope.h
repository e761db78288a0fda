#pragma once

#include "core/dispatch.h"
#include "nybble/rope.h"

namespace nybble {

/// `x` and `out` have five dimensions and are not empty. They and `angles` are contiguous along their last.
/// Returns false if it met a position past the end of `angles`.
NYBBLE_BACKEND_FUNCTION(bool, rope, const TensorView& x, const TensorView& angles, const RopeOptions& options,
                        const TensorView& out);

}  // namespace nybble
