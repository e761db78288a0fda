#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;
using BlockPair = std::pair<int, int>;

std::optional<Format> parse_scale_format(std::string_view name) {
  std::vector choices(names<Format>().begin(), names<Format>().end());
  choices.emplace_back("float32");
  const std::size_t index = find_name("scale_format", name, choices);
  return index + 1 < choices.size() ? std::optional(static_cast<Format>(index)) : std::nullopt;
}

void construct(Scheme* self, std::string_view format, BlockPair block, std::string_view scale_format,
               std::string_view rule, std::string_view global_scope, float scale_max, float amax_floor,
               std::string_view rounding, bool hadamard, std::string_view four_over_six) {
  const Scheme scheme{.format = parse<Format>("format", format),
                      .block = {block.first, block.second},
                      .scale_format = parse_scale_format(scale_format),
                      .rule = parse<ScaleRule>("rule", rule),
                      .global_scope = parse<GlobalScope>("global_scope", global_scope),
                      .scale_max = scale_max,
                      .amax_floor = amax_floor,
                      .rounding = parse<Rounding>("rounding", rounding),
                      .hadamard = hadamard,
                      .four_over_six = parse<FourOverSix>("four_over_six", four_over_six)};
  scheme.validate();
  new (self) Scheme(scheme);
}

nb::dict fields(const Scheme& scheme) {
  nb::dict result;
  result["format"] = name_of(scheme.format);
  result["block"] = BlockPair(scheme.block.across, scheme.block.along);
  result["scale_format"] = scheme.scale_format ? name_of(*scheme.scale_format) : "float32";
  result["rule"] = name_of(scheme.rule);
  result["global_scope"] = name_of(scheme.global_scope);
  result["scale_max"] = scheme.scale_max;
  result["amax_floor"] = scheme.amax_floor;
  result["rounding"] = name_of(scheme.rounding);
  result["hadamard"] = scheme.hadamard;
  result["four_over_six"] = name_of(scheme.four_over_six);
  return result;
}

void bind(nb::module_& module) {
  nb::class_<Scheme>(module, "Scheme")
      .def("__init__", construct, "format"_a, "block"_a, "scale_format"_a, "rule"_a, "global_scope"_a, "scale_max"_a,
           "amax_floor"_a, "rounding"_a, "hadamard"_a, "four_over_six"_a)
      .def("fields", fields)
      .def("on", &Scheme::on);
  module.def("scheme", scheme);
  module.def("scheme_names", scheme_names);
  module.def("format_names", [] { return std::vector(names<Format>().begin(), names<Format>().end()); });
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
