#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "kernel_arguments.h"

namespace nybble::python {
namespace {

using namespace nb::literals;
using WithoutLock = nb::call_guard<Unlocked>;
using File = std::pair<nb::bytes, nb::bytes>;  ///< content and path, which need not be UTF-8

std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }
jit::Source source_of(const File& file) { return {from_bytes(file.first), from_bytes(file.second)}; }
Device device_at(int gpu) { return gpu < 0 ? Device{} : Device{Device::Type::kCuda, gpu}; }

bool read_integer(nb::handle object, std::int64_t& value) {
  return !PyBool_Check(object.ptr()) && PyIndex_Check(object.ptr()) != 0 && nb::try_cast(object, value);
}

std::int64_t integer_of(const char* name, nb::handle object) {
  std::int64_t value = 0;
  if (!read_integer(object, value)) {
    throw TypeError(name, " is ", nb::repr(object).c_str(), ", expected an integer");
  }
  return value;
}

jit::Dimensions dimensions_of(const char* name, nb::handle object) {
  std::int64_t sizes[] = {1, 1, 1};
  bool is_valid = read_integer(object, sizes[0]);
  if (nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object)) {
    const std::size_t count = nb::len(object);
    is_valid = 1 <= count && count <= 3;
    for (std::size_t i = 0; is_valid && i < count; ++i) {
      is_valid = read_integer(nb::object(object[i]), sizes[i]);
    }
  }
  if (!is_valid) {
    throw TypeError(name, " is ", nb::repr(object).c_str(), ", expected an integer or up to three");
  }
  return {sizes[0], sizes[1], sizes[2]};
}

jit::Module compile(const File& source, const std::vector<nb::bytes>& include_dirs,
                    std::map<std::string, std::string> defines, const std::vector<File>& link,
                    std::vector<std::string> kernels, std::string arch, bool debug, bool lineinfo, bool relocatable,
                    std::vector<std::string> sanitize) {
  jit::Options options{{},    std::move(defines), {},          std::move(kernels), std::move(arch),
                       debug, lineinfo,           relocatable, std::move(sanitize)};
  std::ranges::transform(include_dirs, std::back_inserter(options.include_dirs), from_bytes);
  std::ranges::transform(link, std::back_inserter(options.link), source_of);
  jit::Source main = source_of(source);
  const Unlocked released;
  return jit::Module(std::move(main), std::move(options));
}

void launch(const jit::Kernel& kernel, nb::handle grid, nb::handle block, const nb::tuple& objects,
            nb::handle shared_bytes, nb::handle cooperative, std::optional<std::uintptr_t> stream, int default_gpu) {
  if (!PyBool_Check(cooperative.ptr())) {
    throw TypeError("cooperative is ", nb::repr(cooperative).c_str(), ", expected a bool");
  }
  const jit::Launch launch{dimensions_of("grid", grid), dimensions_of("block", block),
                           integer_of("shared_bytes", shared_bytes), cooperative.is(Py_True)};
  const KernelArguments arguments(kernel.name(), objects);
  const Context ctx{.device = arguments.device().value_or(device_at(default_gpu)),
                    .stream = stream ? std::bit_cast<void*>(*stream) : arguments.stream()};
  if (stream && ctx.device.type == Device::Type::kCpu) {
    throw ValueError("", kernel.name(), ": stream is given, expected None for arrays on the CPU");
  }
  const Unlocked released;
  kernel.launch(ctx, launch, arguments.values());
}

void bind(nb::module_& module) {
  nb::class_<jit::Code>(module, "KernelCode")
      .def_prop_ro("log", [](const jit::Code& code) { return to_text(code.log); })
      .def_prop_ro("ptx", [](const jit::Code& code) { return to_text(code.ptx); })
      .def_prop_ro("cubin", [](const jit::Code& code) { return to_bytes(code.cubin); });
  nb::class_<jit::Kernel>(module, "Kernel")
      .def_prop_ro("code", &jit::Kernel::code)
      .def("launch", launch, "grid"_a.none(), "block"_a.none(), "arguments"_a, "shared_bytes"_a.none(),
           "cooperative"_a.none(), "stream"_a.none(), "default_gpu"_a)
      .def(
          "max_cooperative_blocks",
          [](const jit::Kernel& kernel, int gpu, nb::handle block, nb::handle shared_bytes) {
            const jit::Dimensions threads = dimensions_of("block", block);
            const std::int64_t bytes = integer_of("shared_bytes", shared_bytes);
            const Unlocked released;
            return kernel.max_cooperative_blocks(device_at(gpu), threads, bytes);
          },
          "gpu"_a, "block"_a.none(), "shared_bytes"_a.none());
  nb::class_<jit::Module>(module, "KernelModule")
      .def_prop_ro("arch", &jit::Module::arch)
      .def_prop_ro("code", &jit::Module::code)
      .def("kernel", &jit::Module::operator[], WithoutLock())
      .def("lto_ir", [](const jit::Module& self) { return to_bytes(self.lto_ir()); });
  module.def("compile_kernels", compile);
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
