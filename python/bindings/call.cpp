#include "call.h"

#include <unistd.h>

#include <array>

namespace nybble::python {
namespace {

using namespace nb::literals;

unsigned long main_thread = 0;

nb::handle torch_dtype(DType dtype) {
  static std::array<nb::handle, 4> dtypes;  // guarded by the interpreter's lock, which an import may release
  nb::handle& found = dtypes.at(static_cast<std::size_t>(dtype));
  if (!found.is_valid()) {
    found = nb::object(nb::module_::import_("torch").attr(nb::cast(name_of(dtype)))).release();
  }
  return found;
}

}  // namespace

Unlocked::~Unlocked() {
  try {
    PyEval_RestoreThread(state_);
  } catch (...) {
    // An exiting interpreter ends daemon threads by unwinding them, which a destructor cannot pass on. So wait for the
    // process to end, as Python itself does from 3.14 on.
    for (;;) {
      pause();
    }
  }
}

void find_main_thread() {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

void run_signal_handlers() {
  if (PyThread_get_thread_ident() == main_thread) {
    const nb::gil_scoped_acquire held;
    if (PyErr_CheckSignals() != 0) {
      throw nb::python_error();
    }
  }
}

Call::Call(const Array& lead) : lead_(lead), context_{.device = lead.view().device} {
  if (context_.device.type != Device::Type::kCpu) {
    context_.allocator = this;
    context_.stream = lead.current_stream();
  }
}

void* Call::do_allocate(std::size_t bytes, std::size_t /*alignment*/) {
  nb::object tensor = lead_.object().attr("new_empty")(bytes, "dtype"_a = torch_dtype(DType::kUInt8));
  auto* data = Array("allocate", "memory", tensor).view().as<std::byte>();
  allocations_.push_back({data, bytes, std::move(tensor)});
  return data;
}

void Call::do_deallocate(void* data, std::size_t /*bytes*/, std::size_t /*alignment*/) {
  std::erase_if(allocations_, [data](const Allocation& allocation) { return allocation.data == data; });
}

nb::object Call::wrap(const Tensor& tensor) const {
  if (context_.device.type == Device::Type::kCpu) {
    return lead_.wrap(tensor);
  }
  const Allocation& home = *std::ranges::find(allocations_, tensor.owner.get(), &Allocation::data);
  if (tensor.dtype == DType::kUInt8 && tensor.shape == Shape{static_cast<std::int64_t>(home.bytes)}) {
    return home.tensor;
  }
  // Not a view of `home.tensor`, which autograd would forbid changing in place.
  const auto offset = (tensor.as<std::byte>() - home.data) / size_of(tensor.dtype);
  return lead_.object()
      .attr("new_empty")(0, "dtype"_a = torch_dtype(tensor.dtype))
      .attr("set_")(home.tensor.attr("untyped_storage")(), offset, to_tuple(tensor.shape), to_tuple(tensor.strides));
}

}  // namespace nybble::python
