#pragma once

#include "core/backend.h"

namespace nybble::cuda {

NYBBLE_DECLARE_BACKEND(Layout::kPacked);

}  // namespace nybble::cuda
