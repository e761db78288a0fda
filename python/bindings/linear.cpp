// A layer's passes. Each quantized tensor crosses as its one buffer, which autograd can save like any tensor.
#include "nybble/linear.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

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

std::optional<QuantizedTensor> unpack_saved(nb::handle object, const Scheme& scheme, const Shape& shape) {
  return object.is_none() ? std::nullopt : std::optional(unpack(object, scheme, shape, Axis::kColumn));
}

nb::object pack(const Call& call, const std::optional<QuantizedTensor>& q) {
  return q ? call.wrap(q->buffer()) : nb::none();
}

nb::tuple forward(const Recipe& recipe, nb::handle input_object, nb::handle weight_object, nb::handle bias_object,
                  OptionalName out_dtype, bool needs_input_grad, bool needs_weight_grad, nb::handle seed,
                  nb::handle multipliers, nb::handle history,
                  const std::optional<std::pair<nb::handle, nb::handle>>& cached) {
  const Array input("linear", "input", input_object);
  const Array weight("linear", "weight", weight_object);
  const OptionalArray bias("linear", "bias", bias_object);
  const StateArrays arrays(seed, multipliers, history);
  ForwardOptions options{bias.view(), parse_optional<DType>("out_dtype", out_dtype), needs_input_grad,
                         needs_weight_grad};
  std::optional<QuantizedPair> pair;
  if (cached) {
    const Shape& shape = weight.view().shape;
    options.quantized_weight =
        &pair.emplace(QuantizedPair{unpack(cached->first, recipe.weight.rowwise, shape, Axis::kRow),
                                    unpack(cached->second, recipe.weight.columnwise, shape, Axis::kColumn)});
  }
  Call call(input);
  const ForwardResult result = call.run([&](const Context& ctx) {
    return linear_forward(ctx, recipe, input.view(), weight.view(), options, arrays.state());
  });
  return nb::make_tuple(call.wrap(result.output), pack(call, result.saved.input),
                        cached && needs_input_grad ? nb::borrow(cached->second) : pack(call, result.saved.weight));
}

nb::tuple backward(const Recipe& recipe, nb::handle grad_object, nb::handle saved_input, nb::handle saved_weight,
                   std::int64_t in_features, std::string_view input_dtype, std::string_view weight_dtype,
                   OptionalName bias_dtype, bool column_major_weight_grad, nb::handle seed, nb::handle multipliers,
                   nb::handle history) {
  const Array grad("linear_backward", "grad_output", grad_object);
  const StateArrays arrays(seed, multipliers, history);
  const Shape& shape = grad.view().shape;
  const SavedOperands saved{unpack_saved(saved_input, recipe.input.columnwise, {shape.count(1), in_features}),
                            unpack_saved(saved_weight, recipe.weight.columnwise, {shape[-1], in_features})};
  const BackwardOptions options{parse<DType>("input_dtype", input_dtype), parse<DType>("weight_dtype", weight_dtype),
                                parse_optional<DType>("bias_dtype", bias_dtype), column_major_weight_grad};
  Call call(grad);
  const Gradients result = call.run(
      [&](const Context& ctx) { return linear_backward(ctx, recipe, grad.view(), saved, options, arrays.state()); });
  return nb::make_tuple(call.wrap(result.input), call.wrap(result.weight), call.wrap(result.bias));
}

nb::tuple quantize_weight_buffers(const Recipe& recipe, nb::handle weight_object, nb::handle seed,
                                  nb::handle multipliers, nb::handle history) {
  const Array weight("linear", "weight", weight_object);
  const StateArrays arrays(seed, multipliers, history);
  Call call(weight);
  const QuantizedPair pair =
      call.run([&](const Context& ctx) { return quantize_weight(ctx, recipe, weight.view(), arrays.state()); });
  return nb::make_tuple(pack(call, pair.rowwise), pack(call, pair.columnwise));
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
  module.def("linear_forward", forward, "recipe"_a, "input"_a.none(), "weight"_a.none(), "bias"_a.none(),
             "out_dtype"_a.none(), "needs_input_grad"_a, "needs_weight_grad"_a, "seed"_a, "multipliers"_a.none(),
             "history"_a.none(), "cached_weight"_a.none());
  module.def("linear_backward", backward, "recipe"_a, "grad_output"_a, "saved_input"_a.none(), "saved_weight"_a.none(),
             "in_features"_a, "input_dtype"_a, "weight_dtype"_a, "bias_dtype"_a.none(), "column_major_weight_grad"_a,
             "seed"_a, "multipliers"_a.none(), "history"_a.none());
  module.def("quantize_weight", quantize_weight_buffers, "recipe"_a, "weight"_a, "seed"_a, "multipliers"_a.none(),
             "history"_a.none());
  module.def("update_scales", update_layers);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
