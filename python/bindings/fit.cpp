#include "nybble/fit.h"

#include <nanobind/stl/vector.h>

#include "outputs.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

void bind(nb::module_& module) {
  module.def(
      "fit",
      [](nb::handle x_object, const Scheme& scheme, bool search, nb::handle importance_object, float shared_amax,
         std::string_view scale_dtype) {
        const Array x("fit", "x", x_object);
        const OptionalArray importance("fit", "importance", importance_object);
        const FitOptions options{search, importance.view(), shared_amax, parse<DType>("scale_dtype", scale_dtype)};
        Call call(x);
        return parts(call, call.run([&](const Context& ctx) { return fit(ctx, x.view(), scheme, options); }));
      },
      "x"_a.none(), "scheme"_a, "search"_a, "importance"_a.none(), "shared_amax"_a, "scale_dtype"_a);
  module.def(
      "recode",
      [](nb::handle x_object, nb::handle like_object, nb::handle factors_object,
         const std::vector<std::int64_t>& order) {
        const Array x("recode", "x", x_object);
        const QuantizedArray like("recode", like_object);
        const OptionalArray factors("recode", "factors", factors_object);
        std::optional<ErrorFeedback> feedback;
        if (const auto view = factors.view()) {
          feedback = {*view, order};
        }
        Call call(x);
        return parts(call,
                     call.run([&](const Context& ctx) { return recode(ctx, x.view(), like.tensor(), feedback); }));
      },
      "x"_a.none(), "like"_a, "factors"_a.none(), "order"_a);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
