#include "nybble/quantize.h"
#include "ops/common.h"

namespace nybble {

Tensor dequantize(const Context& ctx, const QuantizedTensor& q, DType dtype) {
  check_quantized("dequantize", "q", q, ctx);
  check_floating("dequantize", "dtype", dtype);
  Tensor out = ctx.empty(q.shape, dtype);
  backend::dequantize(ctx, q, out);
  return out;
}

std::optional<Tensor> global_multiplier(const Context& ctx, const QuantizedTensor& q) {
  if (!q.global) {
    return std::nullopt;
  }
  check_device("global_multiplier", "q", q.device(), ctx);
  Tensor out = ctx.empty(q.global->values.shape, DType::kFloat32);
  backend::global_multiplier(ctx, *q.global, q.scheme.two_level_rule().range(), out);
  return out;
}

}  // namespace nybble
