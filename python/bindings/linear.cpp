// A layer's passes. Each quantized tensor crosses as its one buffer, which autograd can save like any tensor.
#include "nybble/linear.h"
#include "function.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "bindings.h"
#include "nybble/matmul.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

class StateArrays {
 public:
  StateArrays(nb::handle seed, nb::handle multipliers, nb::handle history)
      : seed_(seed), multipliers_("linear", "scale", multipliers), history_("linear", "amax_history", history) {}

  [[nodiscard]] PassState state() const {
    const auto multipliers = multipliers_.view();
    return {seed_.value(), multipliers ? std::optional(LayerScales{*multipliers, history_.view()}) : std::nullopt,
            seed_.offset()};
  }

 private:
  Seed seed_;
  OptionalArray multipliers_;
  OptionalArray history_;
};

// The caller's argument keeps the buffer alive.
QuantizedTensor unpack(nb::handle object, const Scheme& scheme, const Shape& shape, Axis axis) {
  const Tensor buffer = Array("linear", "buffer", object).borrowed();
  return QuantizedTensor::from_buffer(buffer, scheme, shape, axis, DType::kFloat32,
                                      gemm_layout({.device = buffer.device}));
}

/// Reads the arrays of one call, and keeps alive any copy that this takes. The caller's arguments keep the others.
class Arrays {
 public:
  explicit Arrays(const char* op) : op_(op) {}

  TensorView operator()(const char* name, nb::handle object) {
    const Array array(op_, name, object);
    if (!array.object().is(object)) {
      copies_.push_back(nb::borrow(array.object()));
    }
    return array.view();
  }
  std::optional<TensorView> optional(const char* name, nb::handle object) {
    return object.is_none() ? std::nullopt : std::optional((*this)(name, object));
  }

 private:
  const char* op_;
  std::vector<nb::object> copies_;
};

using Handles = std::vector<nb::handle>;
using Tokens = std::optional<std::vector<std::int64_t>>;
/// The kind, eps, zero_centered_gamma, weight and bias.
using NormArguments = std::tuple<std::string_view, float, bool, nb::object, nb::object>;
/// The name, whether it is gated, and the fields of a GateClamp or nothing.
using NonlinearityArguments = std::tuple<std::string_view, bool, std::vector<float>>;

Norm norm_of(const NormArguments& arguments, Arrays& arrays) {
  const auto& [kind, eps, zero_centered_gamma, weight, bias] = arguments;
  return {parse<NormKind>("kind", kind), eps, arrays.optional("layer_norm_weight", weight),
          arrays.optional("layer_norm_bias", bias), zero_centered_gamma};
}

std::vector<std::int64_t> tokens_of(const Tokens& tokens, const TensorView& x) {
  return tokens ? *tokens : std::vector{x.shape.count(1)};
}

nb::list wrap_all(const Call& call, const std::vector<Tensor>& tensors) {
  nb::list objects;
  for (const Tensor& tensor : tensors) {
    objects.append(call.wrap(tensor));
  }
  return objects;
}

/// `weight_objects` are matrices or stacks of them. With `quantized_shape` they are row-wise buffers instead.
nb::tuple forward(const Recipe& recipe, nb::handle input_object, const Tokens& tokens, const Handles& weight_objects,
                  const std::optional<std::pair<std::int64_t, std::int64_t>>& quantized_shape, nb::handle bias,
                  const std::optional<NormArguments>& norm, const std::optional<NonlinearityArguments>& nonlinearity,
                  OptionalName out_dtype, bool needs_input_grad, bool needs_weight_grad, nb::handle seed,
                  nb::handle multipliers, nb::handle history) {
  const Array input("linear", "input", input_object);
  Arrays arrays("linear");
  std::vector<TensorView> weights;
  std::vector<QuantizedPair> pairs;
  for (const nb::handle object : weight_objects) {
    if (quantized_shape) {
      const Shape shape{quantized_shape->first, quantized_shape->second};
      pairs.push_back({.rowwise = unpack(object, recipe.weight.rowwise, shape, Axis::kRow)});
      weights.emplace_back(nullptr, DType::kFloat32, shape, pairs.back().rowwise.device());
    } else if (const TensorView weight = arrays("weight", object); weight.shape.rank() == 3 && tokens) {
      for (std::int64_t expert = 0; expert < weight.shape[0]; ++expert) {
        weights.push_back(weight[expert]);
      }
    } else {
      weights.push_back(weight);
    }
  }
  ForwardOptions options{arrays.optional("bias", bias), parse_optional<DType>("out_dtype", out_dtype),
                         needs_input_grad && pairs.empty(), needs_weight_grad, pairs.empty() ? nullptr : pairs.data()};
  if (norm) {
    options.producer = norm_of(*norm, arrays);
  } else if (nonlinearity) {
    options.producer = std::apply(nonlinearity_of, *nonlinearity);
  }
  const StateArrays state(seed, multipliers, history);

  Call call(input);
  const GroupedForwardResult result = call.run([&](const Context& ctx) {
    return grouped_linear_forward(ctx, recipe, input.view(), tokens_of(tokens, input.view()), weights, options,
                                  state.state());
  });
  nb::list saved_inputs;
  nb::list saved_weights;
  for (const SavedOperands& saved : result.saved) {
    if (saved.input) {
      saved_inputs.append(call.wrap(saved.input->buffer()));
    }
    if (saved.weight) {
      saved_weights.append(call.wrap(saved.weight->buffer()));
    }
  }
  return nb::make_tuple(call.wrap(result.output), call.wrap(result.statistics), saved_inputs, saved_weights);
}

/// The column-wise buffer of the norm of `object`, or with no norm of the weight `object`.
nb::object remake(const Recipe& recipe, nb::handle object, const std::optional<NormArguments>& norm,
                  OptionalName out_dtype, nb::handle multipliers) {
  const Array source("linear_backward", norm ? "input" : "weight", object);
  Arrays arrays("linear_backward");
  const ForwardOptions options{.out_dtype = parse_optional<DType>("out_dtype", out_dtype),
                               .needs_input_grad = !norm,
                               .needs_weight_grad = norm.has_value(),
                               .producer = norm ? Producer(norm_of(*norm, arrays)) : Producer()};
  const StateArrays state(nb::int_(0), multipliers, nb::none());
  return Call(source).result_of([&](const Context& ctx) {
    const SavedOperands saved = remake_saved(ctx, recipe, source.view(), source.view(), options, state.state());
    return (norm ? saved.input : saved.weight).value().buffer();
  });
}

/// The weight's rows and columns; whether it is column-major and whether a stack; and the types of the gradients of
/// the input, the weight, the bias and the norm's weight and bias.
using GradientLayout = std::tuple<std::int64_t, std::int64_t, bool, bool, OptionalName, OptionalName, OptionalName,
                                  OptionalName, OptionalName>;

nb::tuple backward(const Recipe& recipe, nb::handle grad_object, const Tokens& given_tokens,
                   const Handles& saved_inputs, const Handles& saved_weights, const GradientLayout& layout, bool defers,
                   const std::optional<std::tuple<NormArguments, nb::handle, nb::handle>>& norm,
                   const std::optional<std::pair<NonlinearityArguments, nb::handle>>& activation, nb::handle seed,
                   nb::handle multipliers, nb::handle history) {
  const Array grad("linear_backward", "grad_output", grad_object);
  const auto& [rows, cols, column_major, is_stacked, input_dtype, weight_dtype, bias_dtype, norm_weight_dtype,
               norm_bias_dtype] = layout;
  const std::vector<std::int64_t> tokens = tokens_of(given_tokens, grad.view());
  std::vector<SavedOperands> saved(tokens.size());
  for (std::size_t e = 0; e < saved.size(); ++e) {
    if (!saved_inputs.empty()) {
      saved[e].input = unpack(saved_inputs.at(e), recipe.input.columnwise, {tokens[e], cols}, Axis::kColumn);
    }
    if (!saved_weights.empty()) {
      saved[e].weight = unpack(saved_weights.at(e), recipe.weight.columnwise, {rows, cols}, Axis::kColumn);
    }
  }
  const auto dtype = [](OptionalName name) { return parse_optional<DType>("the type of a gradient", name); };
  const WeightGradients kind = is_stacked ? WeightGradients::kStacked : WeightGradients::kSeparate;
  BackwardOptions options{dtype(input_dtype), dtype(weight_dtype), dtype(bias_dtype), column_major,
                          defers ? WeightGradients::kDeferred : kind};
  Arrays arrays("linear_backward");
  if (activation) {
    options.activation = {std::apply(nonlinearity_of, activation->first), arrays("output", activation->second)};
  }
  if (norm) {
    const auto& [arguments, input, statistics] = *norm;
    options.norm = {norm_of(arguments, arrays),
                    arrays("input", input),
                    arrays("statistics", statistics),
                    {.weight_dtype = dtype(norm_weight_dtype), .bias_dtype = dtype(norm_bias_dtype)}};
  }
  const StateArrays state(seed, multipliers, history);

  Call call(grad);
  GroupedGradients result = call.run([&](const Context& ctx) {
    return grouped_linear_backward(ctx, recipe, grad.view(), tokens, saved, options, state.state());
  });
  for (const QuantizedTensor& deferred : result.deferred) {
    result.weights.push_back(deferred.buffer());
  }
  return nb::make_tuple(call.wrap(result.input), wrap_all(call, result.biases), call.wrap(result.norm_weight),
                        call.wrap(result.norm_bias), wrap_all(call, result.weights));
}

/// Each entry has the output's gradient, the input, their tokens, the result, and whether to add to that. The first
/// two are column-wise buffers, or plain matrices if there is no recipe.
void compute_weight_gradients(
    const Recipe* recipe,
    const std::vector<std::tuple<nb::handle, nb::handle, std::int64_t, nb::handle, bool>>& entries) {
  Arrays arrays("weight gradient");
  std::deque<QuantizedTensor> buffers;  // operands point at these
  std::vector<WeightGradient> gradients;
  for (const auto& [grad, input, tokens, out_object, accumulate] : entries) {
    const TensorView out = arrays("main_grad", out_object);
    if (recipe == nullptr) {
      gradients.push_back({arrays("grad_output", grad), arrays("input", input), out, accumulate});
    } else {
      gradients.push_back(
          {buffers.emplace_back(unpack(grad, recipe->gradient.columnwise, {tokens, out.shape[0]}, Axis::kColumn)),
           buffers.emplace_back(unpack(input, recipe->input.columnwise, {tokens, out.shape[1]}, Axis::kColumn)), out,
           accumulate});
    }
  }
  const Array lead("weight gradient", "grad_output", std::get<0>(entries.at(0)));
  Call(lead).run([&](const Context& ctx) {
    weight_gradients(ctx, gradients, recipe == nullptr ? NarrowCores::kAuto : recipe->narrow_cores);
  });
}

/// Each entry has the plain `a`, `w`, `out` and `bias` of a Product.
void multiply_each(const std::vector<std::tuple<nb::handle, nb::handle, nb::handle, nb::handle>>& entries) {
  Arrays arrays("linear");
  std::vector<Product> products;
  products.reserve(entries.size());
  for (const auto& [a, w, out, bias] : entries) {
    products.push_back({arrays("input", a), arrays("weight", w), arrays("out", out), arrays.optional("bias", bias)});
  }
  const Array lead("linear", "input", std::get<0>(entries.at(0)));
  Call(lead).run([&](const Context& ctx) { linear_each(ctx, products); });
}

nb::tuple quantize_weight_buffers(const Recipe& recipe, nb::handle weight_object, nb::handle seed,
                                  nb::handle multipliers, nb::handle history) {
  const Array weight("linear", "weight", weight_object);
  const StateArrays arrays(seed, multipliers, history);
  Call call(weight);
  const QuantizedPair pair =
      call.run([&](const Context& ctx) { return quantize_weight(ctx, recipe, weight.view(), arrays.state()); });
  return nb::make_tuple(call.wrap(pair.rowwise.buffer()), call.wrap(pair.columnwise.buffer()));
}

/// `layers` holds each one's multipliers and history, all on one device.
void update_layers(const Recipe& recipe, const std::vector<std::pair<nb::handle, nb::handle>>& layers,
                   bool after_backward) {
  std::vector<LayerScales> scales;
  scales.reserve(layers.size());
  for (const auto& [multipliers, history] : layers) {
    scales.push_back({Array("update", "scale", multipliers).view(), Array("update", "amax_history", history).view()});
  }
  const Array first("update", "scale", layers.at(0).first);
  Call(first).run([&](const Context& ctx) { update_scales(ctx, recipe, scales, after_backward); });
}

void bind(nb::module_& module) {
  module.def("linear_forward", forward, "recipe"_a, "input"_a.none(), "tokens"_a.none(), "weights"_a,
             "quantized_shape"_a.none(), "bias"_a.none(), "norm"_a.none(), "nonlinearity"_a.none(),
             "out_dtype"_a.none(), "needs_input_grad"_a, "needs_weight_grad"_a, "seed"_a, "multipliers"_a.none(),
             "history"_a.none());
  module.def("linear_backward", backward, "recipe"_a, "grad_output"_a, "tokens"_a.none(), "saved_inputs"_a,
             "saved_weights"_a, "layout"_a, "defers"_a, "norm"_a.none(), "activation"_a.none(), "seed"_a,
             "multipliers"_a.none(), "history"_a.none());
  module.def("remake_saved", remake, "recipe"_a, "source"_a, "norm"_a.none(), "out_dtype"_a.none(),
             "multipliers"_a.none());
  module.def("linear_each", multiply_each);
  module.def("weight_gradients", compute_weight_gradients, "recipe"_a.none(), "entries"_a);
  module.def("quantize_weight", quantize_weight_buffers, "recipe"_a, "weight"_a, "seed"_a, "multipliers"_a.none(),
             "history"_a.none());
  module.def("update_scales", update_layers);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
