#include "core/shard.h"

#include "cuda/quantize.h"

namespace nybble::cuda {
namespace {

/// Where the quantizer keeps the amaxes that `like` has room for.
TensorView amaxes_in(const QuantizerPass& pass, std::size_t output, const TensorView& like) {
  const auto& arguments = pass.arguments.outputs[output];
  TensorView view = like;
  view.data = pass.config.outputs[output].has_global() ? arguments.global_amax : arguments.block_amax;
  return view;
}

}  // namespace

void measure_shard(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                   std::span<const Tensor> amaxes) {
  const Queue queue(ctx);
  const Quantization quantization(queue, matrix_of(x), outputs, {});
  launch(queue, quantization.measuring());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (amaxes[i].data != nullptr) {
      cuda::copy(ctx, amaxes_in(quantization.casting(), i, amaxes[i]), amaxes[i]);
    }
  }
}

void cast_shard(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
                const QuantizeOptions& options, std::span<const Tensor> amaxes) {
  const Queue queue(ctx);
  const Quantization quantization(queue, matrix_of(x), outputs, options);
  const QuantizerPass casting = quantization.casting();
  bool blocks_span_tiles = false;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    blocks_span_tiles |= casting.config.outputs[i].has_wide_blocks() && outputs[i]->scheme.block.along != Block::kWhole;
  }
  if (blocks_span_tiles) {
    launch(queue, quantization.measuring());
  }
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (amaxes[i].data != nullptr) {
      cuda::copy(ctx, amaxes[i], amaxes_in(casting, i, amaxes[i]));
    }
  }
  launch(queue, casting);
}

}  // namespace nybble::cuda
