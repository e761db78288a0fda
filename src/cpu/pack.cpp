#include "core/pack.h"

namespace nybble::cpu {

// A product here packs each strip as it reads it, from the plain layout.
QuantizedTensor pack_for_gemm(const Context& /*ctx*/, const QuantizedTensor& q) { return q; }

}  // namespace nybble::cpu
