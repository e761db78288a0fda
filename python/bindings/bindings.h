#pragma once

#include "call.h"
#include "nybble/quantized_tensor.h"

namespace nybble::python {

/// Each file defines one of these, so that the module need not list them.
struct Bindings {
  using Bind = void(nb::module_& module);
  explicit Bindings(Bind* bind) noexcept : bind(bind), next(std::exchange(first, this)) {}

  inline static const Bindings* first = nullptr;
  Bind* bind;
  const Bindings* next;
};

/// For a message, which may quote a path or a line that is not UTF-8.
inline nb::object to_text(std::string_view message) {
  return nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "replace"));  // NOLINT(*-data-usage)
}

/// A seed from Python: an integer, or eight uint8 on the device.
class Seed {
 public:
  explicit Seed(nb::handle object)
      : value_(nb::isinstance<nb::int_>(object) ? nb::cast<std::uint64_t>(object) : 0),
        offset_("quantize", "seed", nb::isinstance<nb::int_>(object) ? nb::handle(Py_None) : object) {}

  [[nodiscard]] std::uint64_t value() const { return value_; }
  [[nodiscard]] std::optional<TensorView> offset() const { return offset_.view(); }

 private:
  std::uint64_t value_;
  OptionalArray offset_;
};

/// The C++ view of a Python `nybble.QuantizedTensor`, which keeps its parts as ordinary arrays.
class QuantizedArray {
 public:
  QuantizedArray(const char* op, nb::handle object);

  [[nodiscard]] const QuantizedTensor& tensor() const { return tensor_; }
  [[nodiscard]] const Array& data() const { return data_; }

 private:
  Array data_;
  Array scales_;
  OptionalArray global_;
  QuantizedTensor tensor_;
};

}  // namespace nybble::python
