#include "nybble/stored_weight.h"

#include "core/matrix.h"
#include "core/pack.h"
#include "ops/common.h"

namespace nybble {
namespace {

void check_nearest(const char* op, const Scheme& scheme) {
  if (scheme.rounding != Rounding::kNearest) {
    throw ValueError(op, ": rounding is 'stochastic', expected 'nearest' for a weight that is stored quantized");
  }
}

/// Whether the global scale is as the quantizer leaves it, which is all that one buffer has room for.
bool has_own_global(const QuantizedTensor& q) {
  const Index count = q.scheme.global_scope == GlobalScope::kRow ? shapes_of(q.scheme, q.shape, q.axis).lines : 1;
  const GlobalForm form = q.scheme.rule == ScaleRule::kNvfp4 ? GlobalForm::kAmax : GlobalForm::kMultiplier;
  return !q.global || (q.global->form == form && q.global->values.count() == count);
}

}  // namespace

void quantize_into(const Context& ctx, const TensorView& x, const QuantizedTensor& out) {
  check_values("quantize_into", "x", x, ctx);
  check_quantized("quantize_into", "out", out, ctx);
  check_nearest("quantize_into", out.scheme);
  if (x.shape != out.shape) {
    throw ShapeError("quantize_into: x has shape ", x.shape, ", expected ", out.shape, " like out");
  }
  if (!has_own_global(out)) {
    throw ValueError("quantize_into: out has a global scale of another form or size than its scheme gives");
  }
  backend::quantize(ctx, with_mergeable_rows(ctx, x), std::array{&out}, {});
}

QuantizedTensor gemm_copy(const Context& ctx, const QuantizedTensor& stored, const Scheme& scheme, Axis axis) {
  check_quantized("gemm_copy", "stored", stored, ctx);
  check_nearest("gemm_copy", scheme);
  if (stored.shape.rank() != 2) {
    throw ShapeError("gemm_copy: stored has shape ", stored.shape, ", expected a matrix");
  }
  if (scheme == stored.scheme && (axis == stored.axis || scheme.is_symmetric()) && has_own_global(stored)) {
    QuantizedTensor same_codes = stored;
    same_codes.axis = axis;
    return backend::pack_for_gemm(ctx, same_codes);
  }
  const bool fits_bfloat16 = stored.scheme.scale_format == Format::kE8M0 && !stored.scheme.hadamard;
  return quantize(ctx, dequantize(ctx, stored, fits_bfloat16 ? DType::kBFloat16 : DType::kFloat32), scheme, axis,
                  {.for_gemm = true});
}

}  // namespace nybble
