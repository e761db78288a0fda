#include "nybble/codec.h"

#include "nybble/names.h"
#include "ops/common.h"

namespace nybble {

Tensor encode(const Context& ctx, const TensorView& x, Format format, const EncodeOptions& options) {
  check_values("encode", "x", x, ctx);
  if (!options.saturate && !numerics::spec(format).has_nan()) {
    throw ValueError("encode: saturate is false, but ", name_of(format), " has neither Inf nor NaN to overflow to");
  }
  if (options.exponent_rounding != ExponentRounding::kUp && format != Format::kE8M0) {
    throw ValueError("encode: rounding applies to e8m0 only, not to ", name_of(format));
  }
  Tensor out = ctx.empty(x.shape, DType::kUInt8);
  if (!backend::encode(ctx, with_mergeable_rows(ctx, x), format, options, out)) {
    throw ValueError("encode: x holds an Inf or a NaN, and ", name_of(format), " has neither");
  }
  return out;
}

Tensor decode(const Context& ctx, const TensorView& codes, Format format) {
  check_device("decode", "codes", codes.device, ctx);
  if (codes.dtype != DType::kUInt8) {
    throw TypeError("decode: codes is ", codes.dtype, ", expected uint8");
  }
  Tensor out = ctx.empty(codes.shape, DType::kFloat32);
  if (!backend::decode(ctx, codes.is_contiguous() ? Tensor{codes, nullptr} : contiguous_copy(ctx, codes), format,
                       out)) {
    throw ValueError("decode: codes holds a value above ", (1 << numerics::spec(format).bits()) - 1,
                     ", the last code of ", name_of(format));
  }
  return out;
}

}  // namespace nybble
