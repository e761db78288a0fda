#include "core/cross_entropy.h"

#include "ops/common.h"

namespace nybble {
namespace {

/// Checks the arguments of either pass. `storage` holds a copy of the logits if they need one.
CrossEntropyJob describe(const Context& ctx, const TensorView& logits, const CrossEntropyTargets& targets,
                         Tensor& storage) {
  check_values("cross_entropy", "logits", logits, ctx);
  const Shape& shape = logits.shape;
  if (shape.rank() < 1 || shape[-1] == 0 || shape.count(1) != std::ssize(targets.classes)) {
    throw ShapeError("cross_entropy: logits has shape ", shape, ", expected at least 1 class for each of ",
                     targets.classes.size(), " targets");
  }
  if (!(targets.smoothing >= 0 && targets.smoothing <= 1)) {  // NOLINT(readability-simplify-boolean-expr): NaN
    throw ValueError("cross_entropy: label_smoothing is ", targets.smoothing, ", expected 0 to 1");
  }
  if (logits.strides[-1] == 1 && shape.rank() == 3) {
    return {{logits.as<std::byte>(), logits.dtype, shape[1], shape[2], logits.strides[1]}, logits.strides[0], targets};
  }
  storage = logits.strides[-1] == 1 ? with_mergeable_rows(ctx, logits) : contiguous_copy(ctx, logits);
  return {matrix_of(storage), 0, targets};
}

}  // namespace

CrossEntropyResult cross_entropy(const Context& ctx, const TensorView& logits, const CrossEntropyTargets& targets) {
  Tensor storage;
  CrossEntropyJob job = describe(ctx, logits, targets, storage);
  const Shape leading(std::span(logits.shape.begin(), logits.shape.end() - 1));
  const Tensor losses = ctx.empty(leading, DType::kFloat32);
  CrossEntropyResult result{targets.mean ? ctx.empty({}, DType::kFloat32) : losses,
                            ctx.empty({job.normalizer_count()}, DType::kFloat32)};
  job.losses = losses.as<float>();
  job.mean = targets.mean ? result.losses.as<float>() : nullptr;
  job.normalizers = result.normalizers.as<float>();
  backend::cross_entropy_pass(ctx, job);
  return result;
}

Tensor cross_entropy_backward(const Context& ctx, const TensorView& logits, const CrossEntropyTargets& targets,
                              const TensorView& normalizers, const TensorView& grad_losses) {
  Tensor storage;
  CrossEntropyJob job = describe(ctx, logits, targets, storage);
  check_state("cross_entropy_backward", "normalizers", normalizers, job.normalizer_count(), ctx);
  check_state("cross_entropy_backward", "grad_losses", grad_losses, targets.mean ? 1 : job.tokens(), ctx);
  Tensor grad_logits = ctx.empty(logits.shape, logits.dtype);
  job.losses = grad_losses.as<float>();
  job.normalizers = normalizers.as<float>();
  job.grad_logits = matrix_of(grad_logits);
  backend::cross_entropy_pass(ctx, job);
  return grad_logits;
}

}  // namespace nybble
