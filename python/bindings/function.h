// Traced functions, which Python names by keys so that they can cross `torch.compile`'s operators as text.
#pragma once

#include <string_view>
#include <vector>

#include "nybble/activation.h"

namespace nybble::python {

/// Null unless `name` is the key of a function.
const ElementwiseFunction* find_function(std::string_view name);

/// `name` is that of a built-in activation, or a key. `clamp` is empty, or holds the fields of a GateClamp.
Nonlinearity nonlinearity_of(std::string_view name, bool gated, const std::vector<float>& clamp);

}  // namespace nybble::python
