#include "core/cross_entropy.h"

#include "cuda/kernels/training_arguments.h"
#include "cuda/queue.h"

namespace nybble::cuda {

void cross_entropy_pass(const Context& ctx, const CrossEntropyJob& job) {
  const Matrix& logits = job.logits;
  Queue(ctx).launch(CrossEntropyConfig{static_cast<int>(logits.dtype), job.is_backward() ? 1 : 0}, job.tokens(),
                    {.logits = logits.data,
                     .classes = logits.cols,
                     .inner_tokens = logits.rows,
                     .outer_stride = job.outer_stride,
                     .inner_stride = logits.row_stride,
                     .targets = std::bit_cast<const i64*>(job.targets.classes.data()),
                     .ignored = job.targets.ignored,
                     .smoothing = job.targets.smoothing,
                     .losses = job.losses,
                     .normalizers = job.normalizers,
                     .grad_logits = job.grad_logits.data},
                    CrossEntropyConfig::kSharedBytes);
}

}  // namespace nybble::cuda
