// Plans a norm's launches: one over whole rows, and then the quantizer's over tiles if there is more to make.
#include <algorithm>

#include "core/backend.h"
#include "core/fused.h"
#include "cuda/producer.h"

namespace nybble::cuda {
namespace {

constexpr Index kBackwardBlocks = 384;     // fills an H100 once; more would only add sums
constexpr Index kMostSumBytes = 96 << 10;  // of shared memory, which every supported chip gives one block

NormConfig config_of(const TensorView& x, const Norm& norm) {
  return {static_cast<int>(x.dtype), norm.kind == NormKind::kLayer ? 1 : 0, dtype_or_absent(norm.weight),
          dtype_or_absent(norm.bias), norm.zero_centered_gamma ? 1 : 0};
}

NormArguments arguments_of(const TensorView& x, const Norm& norm, const TensorView& statistics) {
  return {view_of(matrix_of(x)),  view_or_nothing(norm.weight),        view_or_nothing(norm.bias),
          statistics.as<float>(), norm_divisor(norm.kind, x.shape[1]), norm.eps};
}

/// The threads that share a row. This alone fixes the order of its sums.
int lanes_for(Index cols) { return cols <= 128 ? 8 : (cols <= 1024 ? 32 : kThreads); }

/// Absent tensors pass.
int are_whole_octets(std::initializer_list<PlainView> views) {
  const auto whole = [](const PlainView& x) {
    return is_aligned(x.data) && x.cols % kOctet == 0 && x.row_stride % kOctet == 0;
  };
  return std::ranges::all_of(views, whole) ? 1 : 0;
}

}  // namespace

void apply_norm(const Context& ctx, const TensorView& x, const Norm& norm, const TensorView& statistics,
                const Destination& destination) {
  const Queue queue(ctx);
  const Production production(queue, destination);
  const NormArguments in = arguments_of(x, norm, statistics);
  const bool needs_tiles = !destination.copies().empty() || destination.outputs.row_sum;
  const NormRowsConfig::Arguments arguments{in, view_or_nothing(destination.outputs.plain), production.tensor_amax()};
  const NormRowsConfig config{.norm = config_of(x, norm),
                              .lanes = lanes_for(in.x.cols),
                              .aligned = are_whole_octets({in.x, in.weight, in.bias, arguments.out}),
                              .out_dtype = static_cast<int>(destination.dtype),
                              .stores = !needs_tiles && destination.outputs.plain ? 1 : 0,
                              .measures = arguments.amax != nullptr ? 1 : 0};
  queue.launch(config, ceil_div(in.x.rows, kThreads / config.lanes), arguments, kRowSlotBytes);
  if (needs_tiles) {
    production.run({.is_norm = 1, .norm = config.norm}, {.norm = in}, config.measures != 0);
  }
}

void differentiate_norm(const Context& ctx, const NormBackwardInputs& inputs, const Norm& norm,
                        const NormGradients& gradients) {
  const Queue queue(ctx);
  const NormArguments in = arguments_of(inputs.x, norm, inputs.statistics);
  const int lanes = lanes_for(in.x.cols);
  const Index per_block = kThreads / lanes;
  const Index sum_count = (gradients.weight ? 1 : 0) + (gradients.bias ? 1 : 0);
  const Index band_rows = sum_count == 0 ? 1 : std::max<Index>(ceil_div(in.x.rows, kBackwardBlocks * per_block), 4);
  const Index bands = ceil_div(in.x.rows, band_rows);
  const Index padded = round_up(in.x.cols, kOctet);
  const Index sum_bytes = per_block * sum_count * padded * 4;
  const Tensor sums = ctx.empty({bands, sum_count * padded}, DType::kFloat32);

  const NormBackwardConfig::Arguments arguments{in,
                                                view_or_nothing(inputs.grad_output),
                                                view_or_nothing(inputs.extra_grad_output),
                                                view_or_nothing(inputs.residual_grad),
                                                view_or_nothing(gradients.input),
                                                sums.as<float>(),
                                                band_rows};
  const NormBackwardConfig config{
      .norm = config_of(inputs.x, norm),
      .lanes = lanes,
      .aligned =
          are_whole_octets({in.x, in.weight, arguments.grad, arguments.extra, arguments.residual, arguments.out}),
      .grad_dtype = static_cast<int>(inputs.grad_output.dtype),
      .extra_dtype = dtype_or_absent(inputs.extra_grad_output),
      .residual_dtype = dtype_or_absent(inputs.residual_grad),
      .out_dtype = static_cast<int>(gradients.input.dtype),
      .sums_weight = gradients.weight ? 1 : 0,
      .sums_bias = gradients.bias ? 1 : 0,
      .chip_sum_bytes = sum_bytes <= kMostSumBytes ? static_cast<int>(round_up(sum_bytes, 8 << 10)) : 0};
  queue.launch(config, ceil_div(bands, per_block), arguments, kRowSlotBytes + config.chip_sum_bytes);

  TensorView partial = sums;
  partial.shape[1] = in.x.cols;
  for (const std::optional<Tensor>& out : {gradients.weight, gradients.bias}) {
    if (out) {
      cuda::sum_rows(ctx, partial, *out);
      partial.data = partial.as<float>() + padded;
    }
  }
}

}  // namespace nybble::cuda
