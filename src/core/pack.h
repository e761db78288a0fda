#pragma once

#include "core/dispatch.h"
#include "nybble/quantized_tensor.h"

namespace nybble {

/// The codes and scales of a plain matrix in `gemm_layout(ctx)`.
NYBBLE_BACKEND_FUNCTION(QuantizedTensor, pack_for_gemm, const QuantizedTensor& q);

}  // namespace nybble
