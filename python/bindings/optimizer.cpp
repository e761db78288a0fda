// Each update crosses as a tuple of the five tensors of a ParameterUpdate, with None for those that are absent.
#include "nybble/optimizer.h"

#include "bindings.h"

namespace nybble::python {
namespace {

using namespace nb::literals;

/// Runs `step(context, updates)`. The list is not empty, and its tensors are on one device.
template <class Step>
void with_updates(const char* op, const nb::list& tuples, const Step& step) {
  std::vector<ParameterUpdate> updates;
  std::vector<nb::object> gradients;  // one that was lazily negated is a copy
  updates.reserve(tuples.size());
  gradients.reserve(tuples.size());
  for (const nb::handle item : tuples) {
    const auto tensors = nb::cast<nb::tuple>(item);
    const Array gradient(op, "a gradient", tensors[1]);
    gradients.push_back(nb::borrow(gradient.object()));
    updates.push_back({Array(op, "a parameter", tensors[0]).view(), gradient.view(),
                       OptionalArray(op, "a first moment", tensors[2]).view(),
                       OptionalArray(op, "a second moment", tensors[3]).view(),
                       OptionalArray(op, "a parameter", tensors[4]).view()});
  }
  const Array first(op, "a gradient", gradients.at(0));
  Call(first).run([&](const Context& ctx) { step(ctx, updates); });
}

void adam(const nb::list& tuples, double gradient_scale, double lr, double weight_decay, bool decoupled, double beta1,
          double beta2, double eps, std::optional<std::int64_t> step) {
  with_updates("FusedAdam", tuples, [&](const Context& ctx, std::span<const ParameterUpdate> updates) {
    adam_step(ctx, updates, {lr, beta1, beta2, eps, weight_decay, decoupled, step, gradient_scale});
  });
}

void sgd(const nb::list& tuples, double gradient_scale, double lr, double weight_decay, bool decoupled, double momentum,
         double dampening, bool nesterov) {
  with_updates("FusedSGD", tuples, [&](const Context& ctx, std::span<const ParameterUpdate> updates) {
    sgd_step(ctx, updates, {lr, momentum, dampening, weight_decay, decoupled, nesterov, gradient_scale});
  });
}

void bind(nb::module_& module) {
  module.def("adam_step", adam, "updates"_a, "gradient_scale"_a, "lr"_a, "weight_decay"_a, "decoupled"_a, "beta1"_a,
             "beta2"_a, "eps"_a, "step"_a.none());
  module.def("sgd_step", sgd);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
