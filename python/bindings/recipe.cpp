#include "nybble/recipe.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/tuple.h>

#include "bindings.h"

namespace nybble::python {
namespace {

/// Row-wise then column-wise, for the input, the weight and the gradient.
using Schemes = std::array<Scheme, 6>;
using DelayedSettings = std::tuple<int, std::string_view, int>;

void construct(Recipe* self, const Schemes& s, const std::optional<DelayedSettings>& delayed,
               std::string_view narrow_cores) {
  Recipe recipe{
      {s[0], s[1]}, {s[2], s[3]}, {s[4], s[5]}, std::nullopt, parse<NarrowCores>("narrow_cores", narrow_cores)};
  if (delayed) {
    const auto& [length, algorithm, margin] = *delayed;
    recipe.delayed = {length, parse<AmaxAlgorithm>("amax_compute_algo", algorithm), margin};
  }
  recipe.validate();
  new (self) Recipe(recipe);
}

void bind(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Recipe>(module, "Recipe")
      .def("__init__", construct, "schemes"_a, "delayed"_a.none(), "narrow_cores"_a = "auto");
  module.def("recipe_schemes", [](std::string_view name) {
    const Recipe r = recipe(name);
    return Schemes{r.input.rowwise,     r.input.columnwise, r.weight.rowwise,
                   r.weight.columnwise, r.gradient.rowwise, r.gradient.columnwise};
  });
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
