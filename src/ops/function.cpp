#include "nybble/function.h"

#include <utility>
#include <vector>

#include "core/formula.h"
#include "nybble/numerics/formula.h"
#include "ops/common.h"
#include "ops/destination.h"
#include "ops/gemm/views.h"

namespace nybble {
namespace {

Shape checked_shape(const Context& ctx, const char* op, std::span<const Operand> inputs) {
  Shape shape;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Operand& x = inputs[i];
    const std::string name = "argument " + std::to_string(i + 1);
    x.quantized() != nullptr ? check_quantized(op, name.c_str(), *x.quantized(), ctx)
                             : check_values(op, name.c_str(), x.plain(), ctx);
    const std::optional<Shape> wider = broadcast(shape, x.shape());
    if (!wider) {
      throw ShapeError(op, ": ", name, " has shape ", x.shape(), ", which does not broadcast with ", shape);
    }
    shape = *wider;
  }
  return shape;
}

DType common_dtype(std::span<const Operand> inputs, const Shape& shape) {
  std::optional<DType> common;
  for (const Operand& x : inputs) {
    if (x.shape().rank() != 0 || shape.rank() == 0) {
      common = common.value_or(x.dtype()) == x.dtype() ? x.dtype() : DType::kFloat32;
    }
  }
  return common.value_or(DType::kFloat32);
}

/// The inputs in the form that `apply_formula` takes, with as few dimensions as their strides allow.
class Inputs {
 public:
  /// With `keeps_rows`, the last dimension stays as it is.
  Inputs(const Context& ctx, std::span<const Operand> given, const Shape& shape, bool keeps_rows) {
    for (const Operand& x : given) {
      if (is_read_in_place(x, shape)) {
        keeps_rows = true;
      } else {
        views_.push_back(broadcast_to(values_of(ctx, x), shape).value());  // NOLINT(*-unchecked-optional-access)
      }
    }
    merge_dimensions(shape, keeps_rows);
    operands_.reserve(given.size());
    auto view = views_.begin();
    for (const Operand& x : given) {
      operands_.push_back(is_read_in_place(x, shape) ? x : Operand(*view++));
    }
  }

  /// Fills `to`, in which `rows` and `cols` are yet to be set.
  void apply(const Context& ctx, const Formula& formula, Destination to) const {
    to.rows = shape_.count(1);
    to.cols = shape_[-1];
    if (std::optional<Tensor>& plain = to.outputs.plain) {
      plain->shape = {to.rows, to.cols};
      plain->strides = {to.cols, 1};
    }
    backend::apply_formula(ctx, formula, shape_, operands_, to);
  }

 private:
  static bool is_read_in_place(const Operand& x, const Shape& shape) {
    const QuantizedTensor* q = x.quantized();
    return q != nullptr && !x.is_transposed() && q->shape.count() == shape.count() && q->shape[-1] == shape[-1] &&
           q->axis == Axis::kRow && !q->scheme.hadamard && (is_mergeable(*q) || q->shape.count(2) == 1);
  }

  TensorView values_of(const Context& ctx, const Operand& x) {
    const TensorView stored =
        x.quantized() != nullptr ? decoded_.emplace_back(dequantize(ctx, *x.quantized(), DType::kFloat32)) : x.plain();
    return x.is_transposed() ? stored.transposed() : stored;
  }

  void merge_dimensions(const Shape& shape, bool keeps_rows) {
    // Each run of dimensions that merge, innermost first, with the position of its innermost one.
    std::array<Index, Shape::kMaxRank> sizes{1, 1};
    std::array<int, Shape::kMaxRank> starts{};
    int runs = 0;
    for (int d = shape.rank() - 1; d >= 0; --d) {
      const auto continues = [&](const TensorView& x) {
        return x.strides[d] == x.strides[starts[runs - 1]] * sizes[runs - 1];
      };
      const bool stays = keeps_rows && runs == 0;
      if (shape[d] == 1 && !stays) {
        continue;
      }
      if (runs > (keeps_rows ? 1 : 0) && std::ranges::all_of(views_, continues)) {
        sizes[runs - 1] *= shape[d];
      } else {
        starts[runs] = d;
        sizes[runs++] = shape[d];
      }
    }
    const int rank = std::max(runs, 2);
    std::reverse(sizes.begin(), sizes.begin() + rank);
    shape_ = Shape(std::span(sizes).first(rank));
    for (TensorView& x : views_) {
      const Shape strides = std::exchange(x.strides, shape_);
      x.shape = shape_;
      for (int run = 0; run < rank; ++run) {
        x.strides[-1 - run] = run < runs ? strides[starts[run]] : 0;
      }
    }
  }

  std::vector<Tensor> decoded_;
  std::vector<TensorView> views_;
  std::vector<Operand> operands_;
  Shape shape_;
};

std::shared_ptr<const Formula> make_formula(const FunctionDefinition& definition, int inputs, int results,
                                            std::string source) {
  return std::shared_ptr<const Formula>(
      new Formula{inputs, results, std::move(source), definition.cost, definition.debug, definition.lineinfo});
}

}  // namespace

ElementwiseFunction::ElementwiseFunction(FunctionDefinition definition) : name_(std::move(definition.name)) {
  const int arity = definition.arity;
  if (arity < 1 || arity > formula::kMaxInputs) {
    throw ValueError(name_.c_str(), " has ", arity, " arguments, expected 1 to ", formula::kMaxInputs);
  }
  value_ = make_formula(definition, arity, 1, std::move(definition.value));
  if (!definition.gradient.empty()) {
    gradient_ = make_formula(definition, arity + 1, arity, std::move(definition.gradient));
  }
}

int ElementwiseFunction::arity() const { return value_->inputs; }

const Formula& ElementwiseFunction::formula(const char* op, int arity, bool backward) const {
  if (arity != value_->inputs) {
    throw TypeError(op, ": the function ", name_, " takes ", value_->inputs, " arguments, but would get ", arity);
  }
  if (backward && !gradient_) {
    throw ValueError(op, ": the function ", name_, " has no gradient");
  }
  return backward ? *gradient_ : *value_;
}

Tensor evaluate(const Context& ctx, const ElementwiseFunction& function, std::span<const Operand> inputs,
                std::optional<DType> dtype) {
  const char* op = function.name().c_str();
  const Formula& formula = function.formula(op, static_cast<int>(inputs.size()), false);
  const Shape shape = checked_shape(ctx, op, inputs);
  const DType type = dtype ? *dtype : common_dtype(inputs, shape);
  check_floating(op, "dtype", type);
  Tensor out = ctx.empty(shape, type);
  if (out.count() != 0) {
    Inputs(ctx, inputs, shape, false).apply(ctx, formula, {{.plain = out}, type});
  }
  return out;
}

QuantizedTensor evaluate_quantized(const Context& ctx, const ElementwiseFunction& function,
                                   std::span<const Operand> inputs, const Scheme& scheme, DType dtype,
                                   const QuantizeOptions& options) {
  const char* op = function.name().c_str();
  const Formula& formula = function.formula(op, static_cast<int>(inputs.size()), false);
  const Shape shape = checked_shape(ctx, op, inputs);
  check_floating(op, "dtype", dtype);
  QuantizedTensor q = allocate_quantized(ctx, shape, dtype, scheme, Axis::kRow, options);
  if (shape.count() != 0 && part_count(q) == 1) {
    Inputs(ctx, inputs, shape, true).apply(ctx, formula, {{.rowwise = q}, dtype, 0, 0, options});
  } else {  // square blocks start afresh in each matrix of a stack
    backend::quantize(ctx, evaluate(ctx, function, inputs, dtype), CopiesToFill(&q, nullptr), options);
  }
  q.dtype = common_dtype(inputs, shape);  // so that a product with it keeps the inputs' type
  return q;
}

}  // namespace nybble
