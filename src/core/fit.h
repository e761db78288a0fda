// These have no CUDA form. Every tensor is on the host.
#pragma once

#include "nybble/fit.h"

namespace nybble::cpu {

void fit(const Context& ctx, const TensorView& x, const FitOptions& options, const QuantizedTensor& out);

/// Fills `out.data` under the scales that `out` has. `feedback.factors` is contiguous.
void recode(const Context& ctx, const TensorView& x, const std::optional<ErrorFeedback>& feedback,
            const QuantizedTensor& out);

}  // namespace nybble::cpu
