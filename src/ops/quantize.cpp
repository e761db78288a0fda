#include "nybble/quantize.h"

#include <bit>
#include <utility>

#include "nybble/names.h"
#include "ops/common.h"
#include "ops/destination.h"

namespace nybble {
namespace {

void check_delayed(const Context& ctx, const Scheme& scheme, const DelayedScale& delayed) {
  if (!scheme.can_be_delayed()) {
    throw ValueError(
        "quantize: delayed scaling needs a scheme with one exact scale a tensor, no amax_floor, "
        "no Hadamard transform and a format that has a NaN");
  }
  check_state("quantize", "multiplier", delayed.multiplier, 1, ctx);
  if (delayed.amax) {
    check_state("quantize", "amax", *delayed.amax, 1, ctx);
  }
}

void check_calibrated(const Context& ctx, const Shape& shape, const Scheme& scheme, Axis axis,
                      const QuantizeOptions& options, const CalibratedScale& calibrated) {
  const bool has_one_level = scheme.rule == ScaleRule::kExact && scheme.block.along == Block::kWhole &&
                             numerics::spec(scheme.format).has_nan();
  const bool has_two_levels = scheme.rule == ScaleRule::kNvfp4 && scheme.four_over_six == FourOverSix::kOff;
  if (!(has_one_level || has_two_levels) || scheme.hadamard || axis != Axis::kRow || options.delayed) {
    throw ValueError(
        "quantize: a calibrated scale needs rule nvfp4, or an exact scale a tensor or row and a format that has a "
        "NaN; and a copy by rows with no Hadamard transform, four_over_six or delayed scaling");
  }
  const bool per_row = scheme.block == Block::row() || scheme.global_scope == GlobalScope::kRow;
  check_state("quantize", "calibrated", calibrated.values, per_row ? shape.count(1) : 1, ctx);
}

void check_seed_offset(const Context& ctx, const TensorView& offset) {
  check_device("quantize", "seed_offset", offset.device, ctx);
  if (offset.dtype != DType::kUInt8 || offset.count() != 8 || !offset.is_contiguous() ||
      std::bit_cast<std::uintptr_t>(offset.data) % 8 != 0) {
    throw ValueError("quantize: seed_offset is ", offset.dtype, " of shape ", offset.shape,
                     ", expected 8 aligned uint8");
  }
}

Layout layout_for(const Context& ctx, const QuantizeOptions& options) {
  return options.for_gemm ? gemm_layout(ctx) : Layout::kPlain;
}

}  // namespace

QuantizedTensor allocate_quantized(const Context& ctx, const Shape& shape, DType dtype, const Scheme& scheme, Axis axis,
                                   const QuantizeOptions& options) {
  if (shape.rank() < (axis == Axis::kRow ? 1 : 2)) {
    throw ShapeError("quantize: x has shape ", shape, ", which has no ", name_of(axis), "s");
  }
  scheme.validate();
  if (options.delayed) {
    check_delayed(ctx, scheme, *options.delayed);
  }
  if (options.calibrated) {
    check_calibrated(ctx, shape, scheme, axis, options, *options.calibrated);
  }
  if (options.seed_offset) {
    check_seed_offset(ctx, *options.seed_offset);
  }
  return QuantizedTensor::empty(ctx, scheme, shape, axis, dtype, layout_for(ctx, options));
}

QuantizedPair allocate_quantized_pair(const Context& ctx, const Shape& shape, DType dtype, const Scheme& rowwise,
                                      const Scheme& columnwise, const QuantizeOptions& options) {
  QuantizedTensor by_rows = allocate_quantized(ctx, shape, dtype, rowwise, Axis::kRow, options);
  if (rowwise == columnwise && rowwise.is_symmetric() && shape.rank() >= 2 && by_rows.layout == Layout::kPlain) {
    QuantizedPair pair{by_rows, by_rows};
    pair.columnwise.axis = Axis::kColumn;
    return pair;
  }
  return {std::move(by_rows), allocate_quantized(ctx, shape, dtype, columnwise, Axis::kColumn, options)};
}

Layout gemm_layout(const Context& ctx) {
  return ctx.device.type == Device::Type::kCpu ? Layout::kPlain : Layout::kPacked;
}

Tensor amax(const Context& ctx, const TensorView& x) {
  check_values("amax", "x", x, ctx);
  Tensor out = ctx.empty({}, DType::kFloat32);
  backend::amax(ctx, with_mergeable_rows(ctx, x), out);
  return out;
}

QuantizedTensor quantize(const Context& ctx, const TensorView& x, const Scheme& scheme, Axis axis,
                         const QuantizeOptions& options) {
  check_values("quantize", "x", x, ctx);
  QuantizedTensor q = allocate_quantized(ctx, x.shape, x.dtype, scheme, axis, options);
  backend::quantize(ctx, with_mergeable_rows(ctx, x), std::array{&std::as_const(q)}, options);
  return q;
}

QuantizedPair quantize_both(const Context& ctx, const TensorView& x, const Scheme& rowwise, const Scheme& columnwise,
                            const QuantizeOptions& options) {
  check_values("quantize", "x", x, ctx);
  QuantizedPair pair = allocate_quantized_pair(ctx, x.shape, x.dtype, rowwise, columnwise, options);
  backend::quantize(ctx, with_mergeable_rows(ctx, x), CopiesToFill(&pair.rowwise, &pair.columnwise), options);
  return pair;
}

}  // namespace nybble
