#include "nybble/cuda.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "bindings.h"

namespace nybble::python {

namespace {

void bind(nb::module_& module) {
  using namespace nb::literals;
  module.def("set_cuda_library_folders", cuda::set_library_folders);
  module.def("cuda_libraries", [] {
    nb::list found;
    for (const cuda::LibraryStatus& library : cuda::libraries()) {
      found.append(nb::make_tuple(library.name, library.version, library.detail));
    }
    return found;
  });
  module.def("gpus", [] {
    nb::list found;
    for (const cuda::GpuInfo& gpu : cuda::gpus()) {
      found.append(nb::make_tuple(gpu.name, gpu.capability));
    }
    return found;
  });
  module.def("gpu_of_address", [](std::uintptr_t address) { return cuda::device_of(std::bit_cast<void*>(address)); });
  module.def("cuda_route", [](const Scheme& a, const Scheme& w, int capability, std::string_view narrow_cores) {
    return cuda::route_name(a, w, capability, parse<NarrowCores>("narrow_cores", narrow_cores));
  });
  module.def("inexact_elements", [](nb::handle like) {
    const Array array("inexact_elements", "device", like);
    return Call(array).run(cuda::inexact_elements);
  });
  module.def("emulate_gpu", Array::emulate_gpu, "device"_a.none(), "stream"_a = 0, "address_tag"_a = 0);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
