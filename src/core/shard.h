// The quantizer's two passes, one at a time. `amaxes` has an entry for each output, with no data if it takes none.
#pragma once

#include "core/backend.h"

namespace nybble {

NYBBLE_BACKEND_FUNCTION(void, measure_shard, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                        std::span<const Tensor> amaxes);
NYBBLE_BACKEND_FUNCTION(void, cast_shard, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                        const QuantizeOptions& options, std::span<const Tensor> amaxes);

}  // namespace nybble
