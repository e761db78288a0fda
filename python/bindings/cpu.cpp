#include "nybble/cpu.h"

#include <nanobind/stl/vector.h>

#include "bindings.h"

namespace nybble::python {

namespace {

void bind(nb::module_& module) {
  module.def("cpu_targets", cpu::targets);
  module.def("cpu_target", cpu::target);
  module.def("set_cpu_target", cpu::set_target);
  module.def("cpu_threads", cpu::default_threads);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
