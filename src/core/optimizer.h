#pragma once

#include "core/dispatch.h"
#include "nybble/numerics/update_rule.h"

namespace nybble {

/// No entry is empty. With `is_adam`, each has both moments.
NYBBLE_BACKEND_FUNCTION(void, update_parameters, std::span<const UpdateEntry> entries, const UpdateRule& rule,
                        bool is_adam);

}  // namespace nybble
