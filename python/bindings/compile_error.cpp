#include "nybble/compile_error.h"

#include "bindings.h"

namespace nybble::python {
namespace {

void bind(nb::module_& /*module*/) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const jit::CompileError& error) {
      PyErr_SetObject(nb::module_::import_("nybble.jit.errors").attr("CompileError").ptr(),
                      to_text(error.what()).ptr());
    }
  });
}

const Bindings kBindings(bind);

}  // namespace
}  // namespace nybble::python
