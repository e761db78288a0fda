// Many independent calls of operations, each too small to keep a device busy.
#pragma once

#include <functional>
#include <span>

#include "core/dispatch.h"

namespace nybble {

using Task = std::function<void(const Context& ctx, std::size_t index)>;

/// Calls `task` once for each entry of `elements`, which says how many that call works on. The calls may run on several
/// threads at once, and each must use the context that it is given. One of their exceptions is thrown again.
NYBBLE_BACKEND_FUNCTION(void, run_tasks, std::span<const std::int64_t> elements, const Task& task);

}  // namespace nybble
