#include "nybble/codec.h"

#include "bindings.h"

namespace nybble::python {

namespace {

void bind(nb::module_& module) {
  using namespace nb::literals;
  module.def(
      "encode",
      [](nb::handle object, std::string_view format_name, bool saturate, std::string_view rounding) {
        const Array x("encode", "x", object);
        const auto format = parse<Format>("format", format_name);
        const EncodeOptions options{saturate, parse<ExponentRounding>("rounding", rounding)};
        return Call(x).result_of([&](const Context& ctx) { return encode(ctx, x.view(), format, options); });
      },
      "x"_a.none(), "format"_a, "saturate"_a, "rounding"_a);
  module.def(
      "decode",
      [](nb::handle object, std::string_view format_name) {
        const Array codes("decode", "codes", object);
        const auto format = parse<Format>("format", format_name);
        return Call(codes).result_of([&](const Context& ctx) { return decode(ctx, codes.view(), format); });
      },
      "codes"_a.none(), "format"_a);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
