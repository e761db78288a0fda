#include "nybble/shard.h"

#include "core/pack.h"
#include "core/shard.h"
#include "nybble/transfer.h"
#include "ops/common.h"
#include "ops/destination.h"

namespace nybble {
namespace {

using Copies = std::span<const QuantizedTensor* const>;

std::optional<Index> amax_count(const QuantizedTensor& q, const QuantizeOptions& options) {
  if (options.delayed || (!q.global && q.scheme.block.along != Block::kWhole)) {
    return std::nullopt;
  }
  const bool per_line = q.scheme.block == Block::row() || q.scheme.global_scope == GlobalScope::kRow;
  return per_line ? q.shape[q.axis == Axis::kRow ? 0 : 1] : 1;
}

Tensor zeros(const Context& ctx, Index count) {
  const Tensor on_host = Context{}.empty({count}, DType::kFloat32);
  std::fill_n(on_host.as<float>(), count, 0.0F);
  return to_device(ctx, on_host);
}

}  // namespace

WideAmaxes wide_amaxes(const Context& ctx, const TensorView& x, const OutputRequest& request) {
  const Tensor rows = checked_rows("wide_amaxes", "x", x, ctx);
  const Destination destination = allocate_destination("wide_amaxes", ctx, x.shape, x.dtype, request);
  const CopiesToFill to_fill = destination.copies();
  const Copies copies = to_fill;
  WideAmaxes result;
  std::array<Tensor, 2> amaxes;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (const auto count = amax_count(*copies[i], request.quantize)) {
      amaxes[i] = x.count() == 0 ? zeros(ctx, *count) : ctx.empty({*count}, DType::kFloat32);
      (copies[i]->axis == Axis::kRow ? result.rowwise : result.columnwise) = amaxes[i];
    }
  }
  if (x.count() != 0 && (result.rowwise || result.columnwise)) {
    backend::measure_shard(ctx, rows, copies, amaxes);
  }
  return result;
}

Outputs quantize_shard(const Context& ctx, const TensorView& x, const OutputRequest& request,
                       const WideAmaxes& amaxes) {
  if (request.plain || request.dtype.value_or(x.dtype) != x.dtype) {
    throw ValueError("quantize_shard: request asks for plain or rounded values, expected only copies and a row sum");
  }
  const Tensor rows = checked_rows("quantize_shard", "x", x, ctx);
  const Destination destination = allocate_destination("quantize_shard", ctx, x.shape, x.dtype, request);
  const CopiesToFill to_fill = destination.copies();
  const Copies copies = to_fill;
  std::array<Tensor, 2> given;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    if (const auto count = amax_count(*copies[i], request.quantize)) {
      const std::optional<Tensor>& amax = copies[i]->axis == Axis::kRow ? amaxes.rowwise : amaxes.columnwise;
      if (!amax) {
        throw ValueError("quantize_shard: amaxes has none for a copy, expected ", *count);
      }
      check_state("quantize_shard", "amaxes", *amax, *count, ctx);
      given[i] = *amax;
    }
  }
  if (fill_if_empty(ctx, destination)) {
    return destination.outputs;
  }
  if (!copies.empty()) {
    backend::cast_shard(ctx, rows, copies, request.quantize, given);
  }
  if (destination.outputs.row_sum) {
    backend::sum_rows(ctx, rows, *destination.outputs.row_sum);
  }
  return destination.outputs;
}

QuantizedTensor to_gemm_layout(const Context& ctx, const QuantizedTensor& q) {
  check_quantized("to_gemm_layout", "q", q, ctx);
  if (q.shape.rank() != 2) {
    throw ShapeError("to_gemm_layout: q has shape ", q.shape, ", expected a matrix");
  }
  return backend::pack_for_gemm(ctx, q);
}

}  // namespace nybble
