#pragma once

#include "nybble/error.h"

namespace nybble::jit {

/// A compiler or linker has refused a user's code. The message holds its log, with the user's lines.
class NYBBLE_API CompileError : public ValueError {
 public:
  using ValueError::ValueError;
};

}  // namespace nybble::jit
