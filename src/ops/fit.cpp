#include "core/fit.h"

#include <cmath>
#include <vector>

#include "core/arithmetic.h"
#include "nybble/transfer.h"
#include "ops/common.h"

namespace nybble {
namespace {

bool is_host(const Context& ctx) { return ctx.device.type == Device::Type::kCpu; }

Context host_of(const Context& ctx) { return is_host(ctx) ? ctx : Context{.threads = ctx.threads}; }

Tensor on_host(const Context& ctx, const TensorView& x) {
  return is_host(ctx) ? with_mergeable_rows(ctx, x) : to_host(ctx, x);
}

/// `q` with each of its parts passed through `move`.
template <class Move>
QuantizedTensor with_parts(QuantizedTensor q, const Move& move) {
  q.data = move(q.data);
  q.scales = move(q.scales);
  if (q.global) {
    q.global->values = move(q.global->values);
  }
  return q;
}

QuantizedTensor on_device(const Context& ctx, const QuantizedTensor& q) {
  return is_host(ctx) ? q : with_parts(q, [&](const Tensor& part) { return to_device(ctx, part); });
}

bool is_all_finite(const Context& host, const TensorView& x) { return std::isfinite(*amax(host, x).as<float>()); }

void check_scheme(const char* op, const Scheme& scheme) {
  scheme.validate();
  if (scheme.rounding != Rounding::kNearest || scheme.hadamard) {
    throw ValueError(op, ": the scheme has ", scheme.hadamard ? "a Hadamard transform" : "stochastic rounding",
                     ", expected plain rounding to nearest");
  }
}

void check_options(const Scheme& scheme, const FitOptions& options) {
  if (options.search && !scheme.scale_format) {
    throw ValueError("fit: search needs e8m0 or e4m3 scales, but the scheme's are float32");
  }
  if (options.importance && !options.search) {
    throw ValueError("fit: importance is given, but only search reads it");
  }
  if (!std::isfinite(options.shared_amax) || options.shared_amax < 0) {
    throw ValueError("fit: shared_amax is ", options.shared_amax, ", expected a finite value that is not negative");
  }
  if (options.shared_amax != 0 && scheme.block != Block::tensor() && scheme.global_scope != GlobalScope::kTensor) {
    throw ValueError("fit: shared_amax is given, but the scheme has no scale that spans the tensor");
  }
  check_floating("fit", "scale_dtype", options.scale_dtype);
  if (options.scale_dtype != DType::kFloat32 && scheme.scale_format) {
    throw ValueError("fit: scale_dtype is ", options.scale_dtype, ", but the scheme's scales are not float32");
  }
}

Tensor checked_importance(const Context& ctx, const TensorView& importance, Index cols) {
  check_state("fit", "importance", importance, cols, ctx);
  Tensor values = to_host(ctx, importance);
  for (const float value : std::span(values.as<const float>(), values.count())) {
    if (!std::isfinite(value) || value < 0) {
      throw ValueError("fit: importance holds ", value, ", expected finite values that are not negative");
    }
  }
  return values;
}

Tensor checked_factors(const Context& ctx, const ErrorFeedback& feedback, Index cols) {
  std::vector<bool> seen(cols);
  for (const std::int64_t col : feedback.order) {
    if (col >= 0 && col < cols) {
      seen[col] = true;
    }
  }
  if (std::ssize(feedback.order) != cols || std::ranges::count(seen, true) != cols) {
    throw ValueError("recode: order must hold each of the ", cols, " columns once");
  }
  if (feedback.factors.shape != Shape{cols, cols}) {
    throw ShapeError("recode: factors has shape ", feedback.factors.shape, ", expected ", Shape{cols, cols});
  }
  check_state("recode", "factors", feedback.factors, cols * cols, ctx);
  Tensor factors = on_host(ctx, feedback.factors);
  if (!is_all_finite(host_of(ctx), factors)) {
    throw ValueError("recode: factors holds a NaN or an Inf, expected finite values");
  }
  return factors;
}

}  // namespace

QuantizedTensor fit(const Context& ctx, const TensorView& x, const Scheme& scheme, const FitOptions& options) {
  check_values("fit", "x", x, ctx);
  if (x.shape.rank() < 1) {
    throw ShapeError("fit: x has shape ", x.shape, ", which has no rows");
  }
  check_scheme("fit", scheme);
  check_options(scheme, options);
  FitOptions host_options = options;
  Tensor importance;
  if (options.importance) {
    host_options.importance = importance = checked_importance(ctx, *options.importance, x.shape[-1]);
  }
  const Context host = host_of(ctx);
  if (x.count() == 0) {
    return quantize(ctx, x, scheme);
  }
  const QuantizedTensor q = QuantizedTensor::empty(host, scheme, x.shape, Axis::kRow, x.dtype);
  cpu::fit(host, on_host(ctx, x), host_options, q);
  return on_device(ctx, q);
}

QuantizedTensor recode(const Context& ctx, const TensorView& x, const QuantizedTensor& like,
                       const std::optional<ErrorFeedback>& feedback) {
  check_values("recode", "x", x, ctx);
  check_quantized("recode", "like", like, ctx);
  check_scheme("recode", like.scheme);
  if (x.shape.rank() != 2 || x.shape != like.shape) {
    throw ShapeError("recode: x has shape ", x.shape, ", expected a matrix of the shape of like, ", like.shape);
  }
  if (like.axis != Axis::kRow) {
    throw ValueError("recode: like has axis 'column', expected 'row'");
  }
  const Context host = host_of(ctx);
  const Tensor values = on_host(ctx, x);
  if (!is_all_finite(host, values)) {
    throw ValueError("recode: x holds a NaN or an Inf, expected finite values");
  }
  std::optional<ErrorFeedback> host_feedback = feedback;
  Tensor factors;
  if (host_feedback) {
    host_feedback->factors = factors = checked_factors(ctx, *host_feedback, x.shape[1]);
  }
  QuantizedTensor q = with_parts(like, [&](const Tensor& part) { return to_host(ctx, part); });
  q.dtype = x.dtype;
  if (x.count() != 0) {
    cpu::recode(host, values, host_feedback, q);
  }
  return on_device(ctx, q);
}

}  // namespace nybble
