#include "outputs.h"

#include <nanobind/stl/tuple.h>

namespace nybble::python {

nb::tuple parts(const Call& call, const QuantizedTensor& q) {
  const nb::object global = q.global ? call.wrap(q.global->values) : nb::none();
  return nb::make_tuple(call.wrap(q.data), call.wrap(q.scales), to_tuple(q.shape), name_of(q.dtype), name_of(q.axis),
                        global, name_of(q.global ? q.global->form : GlobalForm::kMultiplier));
}

OutputRequest request_from(nb::handle object) {
  const auto dtype_of = [](const char* argument, nb::handle name) {
    return parse_optional<DType>(argument, nb::cast<OptionalName>(name));
  };
  if (!nb::isinstance<nb::tuple>(object)) {
    return {.dtype = dtype_of("dtype", object)};
  }
  using Handle = nb::handle;
  const auto [plain, dtype, rowwise, columnwise, row_sum, seed_object, multiplier, amax] =
      nb::cast<std::tuple<bool, Handle, Handle, Handle, Handle, Handle, Handle, Handle>>(object);
  const Seed seed(seed_object);
  OutputRequest request{.plain = plain,
                        .dtype = dtype_of("dtype", dtype),
                        .rowwise = nb::cast<std::optional<Scheme>>(rowwise),
                        .columnwise = nb::cast<std::optional<Scheme>>(columnwise),
                        .quantize = {.seed = seed.value(), .seed_offset = seed.offset()},
                        .row_sum = dtype_of("row_sum", row_sum)};
  if (const auto view = OptionalArray("quantize", "multiplier", multiplier).view()) {
    request.quantize.delayed = {*view, OptionalArray("quantize", "amax", amax).view()};
  }
  return request;
}

nb::tuple wrap_outputs(const Call& call, const Outputs& outputs) {
  const auto copy = [&](const std::optional<QuantizedTensor>& q) {
    return q ? nb::object(parts(call, *q)) : nb::none();
  };
  return nb::make_tuple(call.wrap(outputs.plain), copy(outputs.rowwise), copy(outputs.columnwise),
                        call.wrap(outputs.row_sum));
}

namespace {

using namespace nb::literals;

void bind(nb::module_& module) {
  module.def(
      "make_outputs",
      [](nb::handle object, nb::handle request_object) {
        const Array x("quantize", "x", object);
        const OutputRequest request = request_from(request_object);
        Call call(x);
        return wrap_outputs(call, call.run([&](const Context& ctx) { return make_outputs(ctx, x.view(), request); }));
      },
      "x"_a.none(), "request"_a.none());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
