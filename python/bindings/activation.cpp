#include "nybble/activation.h"

#include <nanobind/stl/vector.h>

#include "function.h"
#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

/// With a gradient, this is the backward pass.
nb::tuple apply(nb::handle x_object, nb::handle grad_object, std::string_view name, bool gated,
                const std::vector<float>& clamp, nb::handle request_object) {
  const Array x("activation", "x", x_object);
  const OptionalArray grad_array("activation_backward", "grad_output", grad_object);
  const std::optional<TensorView> grad = grad_array.view();
  const Nonlinearity nonlinearity = nonlinearity_of(name, gated, clamp);
  const OutputRequest request = request_from(request_object);
  Call call(x);
  const Outputs outputs = call.run([&](const Context& ctx) {
    return grad ? activation_backward(ctx, *grad, x.view(), nonlinearity, request)
                : activation_forward(ctx, x.view(), nonlinearity, request);
  });
  return wrap_outputs(call, outputs);
}

void bind(nb::module_& module) {
  module.def("apply_activation", apply, "x"_a.none(), "grad_output"_a.none(), "name"_a, "gated"_a, "clamp"_a,
             "request"_a.none());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
