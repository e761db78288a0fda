// Copies between the host and the context's device, for programs that have no framework to make them.
#pragma once

#include "nybble/context.h"

namespace nybble {

/// Both return a contiguous copy, and wait for the context's stream.
NYBBLE_API Tensor to_device(const Context& ctx, const TensorView& x);
NYBBLE_API Tensor to_host(const Context& ctx, const TensorView& x);

}  // namespace nybble
