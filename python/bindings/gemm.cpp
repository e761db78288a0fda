#include "nybble/gemm.h"

#include "operand.h"

namespace nybble::python {
namespace {

void bind(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "linear",
      [](nb::handle a_object, bool a_is_quantized, nb::handle w_object, bool w_is_quantized, nb::handle bias_object,
         OptionalName out_dtype, std::string_view narrow_cores) {
        const OperandArray a("linear", "a", a_object, a_is_quantized);
        const OperandArray w("linear", "w", w_object, w_is_quantized);
        const OptionalArray bias("linear", "bias", bias_object);
        const GemmOptions options{bias.view(), parse_optional<DType>("out_dtype", out_dtype),
                                  parse<NarrowCores>("narrow_cores", narrow_cores)};
        return Call(a.array()).result_of(
            [&](const Context& ctx) { return linear(ctx, a.operand(), w.operand(), options); });
      },
      "a"_a.none(), "a_is_quantized"_a, "w"_a.none(), "w_is_quantized"_a, "bias"_a.none(), "out_dtype"_a.none(),
      "narrow_cores"_a);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
