// Python objects as the arguments of a user's kernel.
#pragma once

#include <list>

#include "bindings.h"
#include "nybble/jit.h"

namespace nybble::python {

/// Borrows the objects for one launch.
class KernelArguments {
 public:
  KernelArguments(const std::string& kernel, const nb::tuple& objects);

  [[nodiscard]] std::span<const jit::Argument> values() const { return values_; }
  /// That of the first array, if there is one.
  [[nodiscard]] std::optional<Device> device() const { return device_; }
  /// The current one of the first array's framework.
  [[nodiscard]] void* stream() const { return stream_; }

 private:
  jit::Argument read(nb::handle object);
  jit::Argument read_unusual(nb::handle object);
  [[nodiscard]] jit::ArrayView read_dlpack(const nb::dlpack::dltensor& tensor, Device device) const;
  jit::ArrayView read_description(const nb::tuple& description);
  /// True for the first array.
  bool leads(Device device);

  template <class Refusal, class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    throw Refusal("", kernel_, ": argument ", values_.size() + 1, " ", parts...);
  }

  const std::string& kernel_;
  std::vector<jit::Argument> values_;
  std::list<QuantizedArray> quantized_;
  std::vector<nb::object> kept_;
  std::optional<Device> device_;
  void* stream_ = nullptr;
};

}  // namespace nybble::python
