#include "nybble/cross_entropy.h"

#include "bindings.h"
#include "integers.h"

namespace nybble::python {
namespace {

constexpr const char* kOp = "parallel_cross_entropy";

CrossEntropyTargets targets_of(const Array& logits, nb::handle classes, std::int64_t ignored, float smoothing,
                               bool mean) {
  return {integers_of<const std::int64_t>(kOp, "target", classes, logits.object()), ignored, smoothing, mean};
}

nb::tuple forward(nb::handle logits_object, nb::handle classes, std::int64_t ignored, float smoothing, bool mean) {
  const Array logits(kOp, "inp", logits_object);
  const CrossEntropyTargets targets = targets_of(logits, classes, ignored, smoothing, mean);
  Call call(logits);
  const CrossEntropyResult result =
      call.run([&](const Context& ctx) { return cross_entropy(ctx, logits.view(), targets); });
  return nb::make_tuple(call.wrap(result.losses), call.wrap(result.normalizers));
}

nb::object backward(nb::handle logits_object, nb::handle classes, std::int64_t ignored, float smoothing, bool mean,
                    nb::handle normalizers_object, nb::handle grad_object) {
  const Array logits(kOp, "inp", logits_object);
  const Array normalizers(kOp, "normalizers", normalizers_object);
  const Array grad(kOp, "the gradient of the losses", grad_object);
  const CrossEntropyTargets targets = targets_of(logits, classes, ignored, smoothing, mean);
  return Call(logits).result_of([&](const Context& ctx) {
    return cross_entropy_backward(ctx, logits.view(), targets, normalizers.view(), grad.view());
  });
}

void bind(nb::module_& module) {
  module.def("cross_entropy", forward);
  module.def("cross_entropy_backward", backward);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
