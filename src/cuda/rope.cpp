#include "core/rope.h"

#include "cuda/kernels/rope_arguments.h"
#include "cuda/queue.h"
#include "cuda/views.h"

namespace nybble::cuda {
namespace {

HeadsView heads_of(const TensorView& x) { return {x.data, x.strides[0], x.strides[1], x.strides[2], x.strides[3]}; }

}  // namespace

bool rope(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options,
          const TensorView& out) {
  const RopeConfig config{static_cast<int>(x.dtype), static_cast<int>(x.shape[4]), static_cast<int>(angles.shape[1]),
                          static_cast<int>(options.interleaved)};
  const Index tokens = x.shape[0] * x.shape[1];
  const Index token_runs = x.shape[2] * x.shape[3] * config.runs();
  const Index block_tokens = std::clamp<Index>(Index{2} * kThreads / token_runs, 1, config.most_tokens());
  Queue(ctx).launch(config, ceil_div(tokens, block_tokens),
                    {.x = heads_of(x),
                     .out = heads_of(out),
                     .angles = view_of(matrix_of(angles)),
                     .positions = options.positions ? options.positions->data() : nullptr,
                     .tokens = tokens,
                     .inner = x.shape[1],
                     .groups = static_cast<int>(x.shape[2]),
                     .heads = static_cast<int>(x.shape[3]),
                     .block_tokens = static_cast<int>(block_tokens),
                     .sequence_first = options.sequence_first,
                     .backward = options.backward},
                    config.shared_bytes());
  return true;
}

}  // namespace nybble::cuda
