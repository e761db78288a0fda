#include "ops/gemm/arguments.h"

#include "nybble/names.h"
#include "ops/common.h"
#include "ops/gemm/source.h"
#include "ops/gemm/views.h"

namespace nybble {
namespace {

constexpr const char* kOp = "matmul";

void check_groups(const Shape& a, const Shape& b, std::span<const Index> sizes) {
  if (a.rank() != 2 || b.rank() != 3 || b[0] != std::ssize(sizes)) {
    throw ShapeError("matmul: a has shape ", a, " and b ", b, ", but ", sizes.size(), " group_sizes need [M, K] and [",
                     sizes.size(), ", K, N]");
  }
  Index total = 0;
  for (const Index size : sizes) {
    if (size < 0 || size > a[0]) {
      throw ShapeError("matmul: group_sizes holds ", size, ", expected 0 to ", a[0], ", the rows of a");
    }
    total += size;
  }
  if (total != a[0]) {
    throw ShapeError("matmul: group_sizes add up to ", total, ", expected ", a[0],
                     ", the rows of a; slice off any rows that no group uses");
  }
}

MatmulShapes shapes_of(const Shape& a, const Shape& b, const MatmulOptions& options) {
  if (a.rank() < 1 || b.rank() < 1 || a[-1] != b[b.rank() == 1 ? -1 : -2]) {
    throw ShapeError("matmul: a has shape ", a, " and b ", b, ", expected [..., M, K] and [..., K, N]");
  }
  MatmulShapes shapes{.a_batch = with_last(a, 2),
                      .b_batch = with_last(b, 2),
                      .cols = b.rank() == 1 ? 1 : b[-1],
                      .a_is_vector = a.rank() == 1,
                      .b_is_vector = b.rank() == 1};
  const std::optional<Shape> batch = broadcast(shapes.a_batch, shapes.b_batch);
  if (!batch) {
    throw ShapeError("matmul: a has shape ", a, " and b ", b, ", whose leading dimensions do not broadcast");
  }
  shapes.batch = *batch;
  if (options.group_sizes) {
    check_groups(a, b, *options.group_sizes);
  } else {
    shapes.result = *batch;
  }
  shapes.result = shapes.a_is_vector ? shapes.result : with_last(shapes.result, 0, {a[-2]});
  shapes.result = shapes.b_is_vector ? shapes.result : with_last(shapes.result, 0, {b[-1]});
  return shapes;
}

void check_tensor(const Context& ctx, const char* name, const std::optional<TensorView>& x, const Shape& expected,
                  const Shape& alternative) {
  if (!x) {
    return;
  }
  check_values(kOp, name, *x, ctx);
  if (x->shape == expected || x->shape == alternative) {
    return;
  }
  if (expected == alternative) {
    throw ShapeError("matmul: ", name, " has shape ", x->shape, ", expected ", expected);
  }
  throw ShapeError("matmul: ", name, " has shape ", x->shape, ", expected ", expected, " or ", alternative);
}

void check_inputs(const Context& ctx, const MatmulOptions& options, const MatmulShapes& shapes) {
  if (options.alphas) {
    check_tensor(ctx, "alpha", options.alphas, {shapes.cols},
                 options.alphas->count() == 1 ? options.alphas->shape : Shape{});
  }
  if (options.c) {
    check_values(kOp, "c", *options.c, ctx);
    if (!broadcast_to(*options.c, shapes.result)) {
      throw ShapeError("matmul: c has shape ", options.c->shape, ", which does not broadcast to ", shapes.result);
    }
    if (!options.beta) {
      throw ValueError("matmul: c is given, but beta is not; beta=1 adds c to the product");
    }
  } else if (const float beta = options.beta.value_or(0); beta != 0) {
    throw ValueError("matmul: beta is ", beta, ", but there is no c");
  }
  check_tensor(ctx, "bias", options.bias, {shapes.cols}, with_last(shapes.batch, 0, {shapes.cols}));
  const bool has_activation = options.activation != Activation::kIdentity;
  if (has_activation && options.function != nullptr) {
    throw ValueError("matmul: a function is given together with an activation, expected one of them");
  }
  if (options.backward && (!options.aux || !(has_activation || options.function != nullptr))) {
    throw ValueError("matmul: backward needs an activation, and aux with its saved input");
  }
}

void check_outputs(const Context& ctx, const MatmulOptions& options, const MatmulShapes& shapes) {
  check_tensor(ctx, "out", options.out, shapes.result, shapes.result);
  check_tensor(ctx, "aux", options.aux, shapes.result, shapes.result);
  check_tensor(ctx, "bias_grad", options.bias_grad, {shapes.cols}, with_last(shapes.batch, 0, {shapes.cols}));
  if (options.bias_grad && !options.bias_grad->is_contiguous()) {
    throw ShapeError("matmul: bias_grad has strides ", options.bias_grad->strides, ", expected a contiguous tensor");
  }
  if (options.amax) {
    check_state(kOp, "amax", *options.amax, 1, ctx);
  }
  if (options.out_dtype) {
    check_floating(kOp, "out_dtype", *options.out_dtype);
    if (options.out && options.out->dtype != options.out_dtype) {
      throw TypeError("matmul: out is ", options.out->dtype, ", but out_dtype is ", *options.out_dtype);
    }
  }

  const auto outputs = written_by(options);
  for (const auto* output = outputs.begin(); output != outputs.end(); ++output) {
    const auto [name, x] = *output;
    if (x != nullptr && !has_distinct_elements(*x)) {
      throw ValueError("matmul: ", name, " has strides ", x->strides, ", under which elements share memory");
    }
    for (const auto& [other_name, other] : std::span(outputs.begin(), output)) {
      if (x != nullptr && other != nullptr && may_share_elements(*x, *other)) {
        throw ValueError("matmul: the outputs ", other_name, " and ", name, " share memory");
      }
    }
  }
}

}  // namespace

WrittenTensors written_by(const MatmulOptions& options) {
  const auto of = [](const std::optional<TensorView>& x) { return x ? &*x : nullptr; };
  return {{{"out", of(options.out)},
           {"aux", options.backward ? nullptr : of(options.aux)},
           {"amax", of(options.amax)},
           {"bias_grad", of(options.bias_grad)}}};
}

MatmulShapes check_matmul(const Context& ctx, const Operand& a, const Operand& b, const MatmulOptions& options,
                          const Scheme* out_scheme) {
  check_operand(kOp, "a", a, ctx);
  check_operand(kOp, "b", b, ctx);
  const auto is_float32 = [](const Operand& x) { return x.quantized() == nullptr && x.dtype() == DType::kFloat32; };
  if (options.precision && !is_float32(a) && !is_float32(b)) {
    throw ValueError("matmul: precision is '", name_of(*options.precision),
                     "', but it is for float32 operands and neither is one");
  }
  if (out_scheme != nullptr && (options.out || options.out_dtype)) {
    throw ValueError("matmul: out_scheme excludes ", options.out ? "out" : "out_dtype");
  }
  const MatmulShapes shapes = shapes_of(a.shape(), b.shape(), options);
  check_inputs(ctx, options, shapes);
  check_outputs(ctx, options, shapes);
  return shapes;
}

}  // namespace nybble
