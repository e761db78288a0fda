#include "nybble/quantize.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "nybble/delayed_scaling.h"
#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

/// An attribute's name as a template argument, so that each is made into a Python string once.
template <std::size_t kSize>
struct Name {
  constexpr Name(const char (&name)[kSize]) { std::ranges::copy(name, text); }  // NOLINT(google-explicit-constructor)
  char text[kSize]{};
};

template <Name kName>
nb::object attribute(nb::handle object) {
  static const nb::handle name = PyUnicode_InternFromString(kName.text);
  return nb::getattr(object, name);
}

template <class Enum, Name kName>
Enum parse_attribute(nb::handle object) {
  return parse<Enum>(kName.text, nb::cast<std::string_view>(attribute<kName>(object)));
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
    : data_(op, "data", attribute<"data">(object)),
      scales_(op, "scales", attribute<"scales">(object)),
      global_(op, "global_scale", attribute<"stored_global">(object)) {
  std::optional<GlobalScale> global;
  if (const auto view = global_.view()) {
    global = {{*view, nullptr}, parse_attribute<GlobalForm, "global_form">(object)};
  }
  tensor_ = QuantizedTensor::from_parts(data_.borrowed(), scales_.borrowed(),
                                        nb::cast<const Scheme&>(attribute<"native">(attribute<"scheme">(object))),
                                        Shape(nb::cast<std::vector<std::int64_t>>(attribute<"shape">(object))), global,
                                        parse_attribute<Axis, "axis">(object), parse_attribute<DType, "dtype">(object));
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
  module.def(
      "quantize_calibrated",
      [](nb::handle x_object, const Scheme& scheme, nb::handle values_object, std::string_view form) {
        const Array x("quantize", "x", x_object);
        const Array values("quantize", "calibrated", values_object);
        const QuantizeOptions options{.calibrated = {{values.view(), parse<GlobalForm>("form", form)}}};
        Call call(x);
        return parts(
            call, call.run([&](const Context& ctx) { return quantize(ctx, x.view(), scheme, Axis::kRow, options); }));
      },
      "x"_a.none(), "scheme"_a, "values"_a.none(), "form"_a);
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
