// The checks on the arguments of `matmul`.
#pragma once

#include "nybble/matmul.h"

namespace nybble {

struct MatmulShapes {
  Shape a_batch;
  Shape b_batch;
  Shape batch;  ///< one entry for each job; with groups, their number
  Shape result;
  std::int64_t cols = 0;
  bool a_is_vector = false;
  bool b_is_vector = false;
};

/// The tensors that a call writes, by name. Those that it lacks are null.
using WrittenTensors = std::array<std::pair<const char*, const TensorView*>, 4>;
WrittenTensors written_by(const MatmulOptions& options);

/// Throws unless all the arguments fit together.
MatmulShapes check_matmul(const Context& ctx, const Operand& a, const Operand& b, const MatmulOptions& options,
                          const Scheme* out_scheme);

}  // namespace nybble
