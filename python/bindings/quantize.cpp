#include "nybble/quantize.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "nybble/delayed_scaling.h"
#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

template <class Enum>
Enum parse_attribute(nb::handle object, const char* name) {
  return parse<Enum>(name, nb::cast<std::string_view>(object.attr(name)));
}

struct QuantizeArguments {
  QuantizeArguments(nb::handle object, nb::handle seed_object, nb::handle multiplier_object, nb::handle amax_object)
      : x("quantize", "x", object),
        multiplier("quantize", "multiplier", multiplier_object),
        amax("quantize", "amax", amax_object),
        seed(seed_object),
        options{.seed = seed.value(), .seed_offset = seed.offset()} {
    if (const auto view = multiplier.view()) {
      options.delayed = {*view, amax.view()};
    }
  }

  Array x;
  OptionalArray multiplier;
  OptionalArray amax;
  Seed seed;
  QuantizeOptions options;
};

}  // namespace

QuantizedArray::QuantizedArray(const char* op, nb::handle object)
    : data_(op, "data", object.attr("data")),
      scales_(op, "scales", object.attr("scales")),
      global_(op, "global_scale", object.attr("stored_global")) {
  std::optional<GlobalScale> global;
  if (const auto view = global_.view()) {
    global = {{*view, nullptr}, parse_attribute<GlobalForm>(object, "global_form")};
  }
  tensor_ = QuantizedTensor::from_parts(data_.borrowed(), scales_.borrowed(),
                                        nb::cast<const Scheme&>(object.attr("scheme").attr("native")),
                                        Shape(nb::cast<std::vector<std::int64_t>>(object.attr("shape"))), global,
                                        parse_attribute<Axis>(object, "axis"), parse_attribute<DType>(object, "dtype"));
}

namespace {

void bind(nb::module_& module) {
  module.def(
      "amax",
      [](nb::handle object) {
        const Array x("amax", "x", object);
        return Call(x).result_of([&](const Context& ctx) { return amax(ctx, x.view()); });
      },
      "x"_a.none());
  module.def(
      "quantize",
      [](nb::handle x, const Scheme& scheme, std::string_view axis_name, nb::handle seed, nb::handle multiplier,
         nb::handle amax) {
        const QuantizeArguments in(x, seed, multiplier, amax);
        const auto axis = parse<Axis>("axis", axis_name);
        Call call(in.x);
        return parts(
            call, call.run([&](const Context& ctx) { return quantize(ctx, in.x.view(), scheme, axis, in.options); }));
      },
      "x"_a.none(), "scheme"_a, "axis"_a, "seed"_a, "multiplier"_a.none(), "amax"_a.none());
  module.def(
      "quantize_both",
      [](nb::handle x, const Scheme& rowwise, const Scheme& columnwise, nb::handle seed, nb::handle multiplier,
         nb::handle amax) {
        const QuantizeArguments in(x, seed, multiplier, amax);
        Call call(in.x);
        const QuantizedPair pair = call.run(
            [&](const Context& ctx) { return quantize_both(ctx, in.x.view(), rowwise, columnwise, in.options); });
        return nb::make_tuple(parts(call, pair.rowwise), parts(call, pair.columnwise));
      },
      "x"_a.none(), "rowwise"_a, "columnwise"_a, "seed"_a, "multiplier"_a.none(), "amax"_a.none());
  module.def("check_parts", [](nb::handle q) { QuantizedArray("from_parts", q); });
  module.def("dequantize", [](nb::handle object, std::string_view dtype_name) {
    const QuantizedArray q("dequantize", object);
    const auto dtype = parse<DType>("dtype", dtype_name);
    return Call(q.data()).result_of([&](const Context& ctx) { return dequantize(ctx, q.tensor(), dtype); });
  });
  module.def("transpose", [](nb::handle object) {
    const QuantizedArray q("transpose", object);
    Call call(q.data());
    const QuantizedTensor result = call.run([&](const Context& ctx) { return transpose(ctx, q.tensor()); });
    return nb::make_tuple(call.wrap(result.data), call.wrap(result.scales));
  });
  module.def("global_multiplier", [](nb::handle object) {
    const QuantizedArray q("global_scale", object);
    return Call(q.data()).result_of([&](const Context& ctx) { return global_multiplier(ctx, q.tensor()); });
  });
  module.def("update_delayed_scale", [](nb::handle history_object, nb::handle multiplier_object,
                                        std::string_view format, std::string_view algorithm, int margin) {
    const Array history("update_delayed_scale", "history", history_object);
    const Array multiplier("update_delayed_scale", "multiplier", multiplier_object);
    const auto length = static_cast<int>(std::min<std::int64_t>(history.view().count(), INT32_MAX));
    Call(history).run([&](const Context& ctx) {
      update_delayed_scale(ctx, history.view(), multiplier.view(), parse<Format>("format", format),
                           {length, parse<AmaxAlgorithm>("algorithm", algorithm), margin});
    });
  });
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
