#include "core/pack.h"

#include "core/backend.h"
#include "cuda/convert.h"

namespace nybble::cuda {

QuantizedTensor pack_for_gemm(const Context& ctx, const QuantizedTensor& q) {
  const QuantizedTensor by_lines = q.axis == Axis::kRow ? q : transpose(ctx, q);
  QuantizedTensor out = QuantizedTensor::empty(ctx, q.scheme, q.shape, q.axis, q.dtype, Layout::kPacked);
  const Queue queue(ctx);
  recode_into(queue, encoded(by_lines), encoded(out), false);
  rescale_into(queue, encoded(by_lines), encoded(out));
  if (q.global && out.global) {
    copy(ctx, q.global->values, out.global->values);
  }
  return out;
}

}  // namespace nybble::cuda
