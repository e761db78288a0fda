#include "core/rope.h"

#include "ops/common.h"

namespace nybble {
namespace {

void check_arguments(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options) {
  check_values("rope", "x", x, ctx);
  check_device("rope", "angles", angles.device, ctx);
  if (angles.dtype != DType::kFloat32) {
    throw TypeError("rope: angles is ", angles.dtype, ", expected float32");
  }
  if (x.shape.rank() != 4 && x.shape.rank() != 5) {
    throw ShapeError("rope: x has shape ", x.shape, ", expected 4 or 5 dimensions");
  }
  if (angles.shape.rank() != 2 || angles.shape[1] % 2 != 0 || angles.shape[1] > x.shape[-1]) {
    throw ShapeError("rope: angles has shape ", angles.shape, ", expected [positions, r] with an even r of at most ",
                     x.shape[-1]);
  }
  const std::int64_t length = x.shape[options.sequence_first ? 0 : 1];
  if (!options.positions && length > angles.shape[0]) {
    throw ShapeError("rope: angles has ", angles.shape[0], " positions, expected at least ", length);
  }
  if (options.positions && std::ssize(*options.positions) != x.shape[0] * x.shape[1]) {
    throw ShapeError("rope: positions has ", options.positions->size(), " entries, expected ", x.shape[0] * x.shape[1]);
  }
}

bool has_contiguous_channels(const TensorView& x) { return x.shape[-1] <= 1 || x.strides[-1] == 1; }

Tensor with_contiguous_channels(const Context& ctx, const TensorView& x) {
  return has_contiguous_channels(x) ? Tensor{x, nullptr} : contiguous_copy(ctx, x);
}

TensorView with_head_groups(TensorView x) {
  if (x.shape.rank() == 4) {
    x.shape = {x.shape[0], x.shape[1], 1, x.shape[2], x.shape[3]};
    x.strides = {x.strides[0], x.strides[1], 0, x.strides[2], x.strides[3]};
  }
  return x;
}

}  // namespace

void rope(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options,
          const TensorView& out) {
  check_arguments(ctx, x, angles, options);
  check_device("rope", "out", out.device, ctx);
  if (out.dtype != x.dtype) {
    throw TypeError("rope: out is ", out.dtype, ", expected ", x.dtype);
  }
  if (out.shape != x.shape || (out.count() != 0 && !has_contiguous_channels(out))) {
    throw ShapeError("rope: out has shape ", out.shape, " and strides ", out.strides, ", expected ", x.shape,
                     " with contiguous channels");
  }
  if (x.count() != 0 && !backend::rope(ctx, with_head_groups(with_contiguous_channels(ctx, x)),
                                       with_contiguous_channels(ctx, angles), options, with_head_groups(out))) {
    throw ValueError("rope: a token's position is outside the ", angles.shape[0], " that angles has");
  }
}

Tensor rope(const Context& ctx, const TensorView& x, const TensorView& angles, const RopeOptions& options) {
  Tensor out = ctx.empty(x.shape, x.dtype);
  rope(ctx, x, angles, options, out);
  return out;
}

}  // namespace nybble
