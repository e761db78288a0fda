#include "core/cross_entropy.h"

#include "cuda/kernels/training_arguments.h"
#include "cuda/queue.h"

namespace nybble::cuda {

void cross_entropy_pass(const Context& ctx, const CrossEntropyJob& job) {
  using Config = CrossEntropyConfig;
  const Matrix& logits = job.logits;
  const Config::Arguments arguments{.tokens = job.tokens(),
                                    .logits = logits.data,
                                    .classes = logits.cols,
                                    .inner_tokens = logits.rows,
                                    .outer_stride = job.outer_stride,
                                    .inner_stride = logits.row_stride,
                                    .targets = std::bit_cast<const i64*>(job.targets.classes.data()),
                                    .ignored = job.targets.ignored,
                                    .smoothing = job.targets.smoothing,
                                    .is_mean = job.targets.mean ? 1 : 0,
                                    .losses = job.losses,
                                    .mean = job.mean,
                                    .normalizers = job.normalizers,
                                    .grad_logits = job.grad_logits.data};
  const Queue queue(ctx);
  queue.launch(Config{job.is_backward() ? Config::kGradients : Config::kLosses, static_cast<int>(logits.dtype)},
               job.tokens(), arguments, Config::kSharedBytes);
  queue.launch(Config{Config::kMean}, job.mean != nullptr ? 1 : 0, arguments, Config::kSharedBytes);
}

}  // namespace nybble::cuda
