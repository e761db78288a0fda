#include "nybble/norm.h"

#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

nb::tuple forward(nb::handle x_object, nb::handle weight_object, nb::handle bias_object, std::string_view kind,
                  float eps, bool zero_centered_gamma, nb::handle request_object) {
  const Array x("norm", "x", x_object);
  const OptionalArray weight("norm", "weight", weight_object);
  const OptionalArray bias("norm", "bias", bias_object);
  const Norm norm{parse<NormKind>("kind", kind), eps, weight.view(), bias.view(), zero_centered_gamma};
  const OutputRequest request = request_from(request_object);
  Call call(x);
  const NormResult result = call.run([&](const Context& ctx) { return norm_forward(ctx, x.view(), norm, request); });
  return nb::make_tuple(wrap_outputs(call, result.outputs), call.wrap(result.statistics));
}

nb::tuple backward(nb::handle grad_object, nb::handle x_object, nb::handle statistics_object, nb::handle weight_object,
                   std::string_view kind, bool zero_centered_gamma, OptionalName weight_dtype, OptionalName bias_dtype,
                   nb::handle extra_object, nb::handle residual_object) {
  constexpr const char* kOp = "norm_backward";
  const Array grad(kOp, "grad_output", grad_object);
  const Array x(kOp, "x", x_object);
  const Array statistics(kOp, "statistics", statistics_object);
  const OptionalArray weight(kOp, "weight", weight_object);
  const OptionalArray extra(kOp, "extra_grad_output", extra_object);
  const OptionalArray residual(kOp, "residual_grad", residual_object);
  const Norm norm{
      .kind = parse<NormKind>("kind", kind), .weight = weight.view(), .zero_centered_gamma = zero_centered_gamma};
  const NormBackwardOptions options{.extra_grad_output = extra.view(),
                                    .residual_grad = residual.view(),
                                    .weight_dtype = parse_optional<DType>("weight_dtype", weight_dtype),
                                    .bias_dtype = parse_optional<DType>("bias_dtype", bias_dtype)};
  Call call(x);
  const NormGradients result = call.run(
      [&](const Context& ctx) { return norm_backward(ctx, grad.view(), x.view(), statistics.view(), norm, options); });
  return nb::make_tuple(call.wrap(result.input), call.wrap(result.weight), call.wrap(result.bias));
}

void bind(nb::module_& module) {
  module.def("norm_forward", forward, "x"_a.none(), "weight"_a.none(), "bias"_a.none(), "kind"_a, "eps"_a,
             "zero_centered_gamma"_a, "request"_a.none());
  module.def("norm_backward", backward, "grad_output"_a.none(), "x"_a.none(), "statistics"_a.none(), "weight"_a.none(),
             "kind"_a, "zero_centered_gamma"_a, "weight_dtype"_a.none(), "bias_dtype"_a.none(),
             "extra_grad_output"_a.none(), "residual_grad"_a.none());
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
