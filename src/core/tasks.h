// Independent pieces of work that each take several operations, such as the experts of a layer.
#pragma once

#include <functional>
#include <span>

#include "core/dispatch.h"

namespace nybble {

/// Does the pieces from `first` to before `last`, with the context that it is given.
using Task = std::function<void(const Context& ctx, std::size_t first, std::size_t last)>;

/// Has `task` do every piece, in the batches that suit the device. `multiply_adds` says how large each is. Calls may
/// run on several threads at once, and then one of their exceptions is thrown again.
NYBBLE_BACKEND_FUNCTION(void, run_tasks, std::span<const double> multiply_adds, const Task& task);

/// A hint that the next operation reads all of the contiguous `x`, in an order that hardware cannot foresee.
NYBBLE_BACKEND_FUNCTION(void, warm, const TensorView& x);

}  // namespace nybble
