#include "bindings.h"
#include "nybble/heartbeat.h"

namespace nb = nanobind;

NB_MODULE(_core, module) {
  using namespace nybble::python;
  module.attr("__version__") = NYBBLE_VERSION;
  nb::set_leak_warnings(false);  // PyTorch never frees its operator registry, which reaches our cached schemes
  find_main_thread();
  nybble::cpu::set_heartbeat(run_signal_handlers);

  // The classes are defined in Python, so that Python code raises the same ones.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    const auto raise = [](const char* type, const nybble::Error& error) {
      PyErr_SetObject(nb::module_::import_("nybble.errors").attr(type).ptr(), to_text(error.what()).ptr());
    };
    try {
      std::rethrow_exception(thrown);
    } catch (const nybble::ShapeError& error) {
      raise("ShapeError", error);
    } catch (const nybble::ValueError& error) {
      raise("ArgumentError", error);
    } catch (const nybble::TypeError& error) {
      raise("ArgumentTypeError", error);
    } catch (const nybble::DeviceError& error) {
      raise("DeviceError", error);
    }
  });

  for (const Bindings* file = Bindings::first; file != nullptr; file = file->next) {
    file->bind(module);
  }
}
