#include "core/matrix.h"
#include "nybble/quantize.h"
#include "ops/common.h"

namespace nybble {

QuantizedTensor transpose(const Context& ctx, const QuantizedTensor& q) {
  check_quantized("transpose", "q", q, ctx);
  if (q.shape.rank() < 2) {
    throw ShapeError("transpose: q has shape ", q.shape, ", expected at least 2 dimensions");
  }
  QuantizedTensor out = q;
  std::swap(out.shape[-1], out.shape[-2]);
  out.axis = q.axis == Axis::kRow ? Axis::kColumn : Axis::kRow;
  out.scales = contiguous_copy(ctx, q.scales.transposed());
  out.data = ctx.empty(shapes_of(out.scheme, out.shape, out.axis).data, DType::kUInt8);
  backend::transpose_codes(ctx, q, out);
  return out;
}

}  // namespace nybble
