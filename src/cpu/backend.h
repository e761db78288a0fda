#pragma once

#include "core/backend.h"

namespace nybble::cpu {

NYBBLE_DECLARE_BACKEND(Layout::kPlain);

}  // namespace nybble::cpu
