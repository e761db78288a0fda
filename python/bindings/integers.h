// PyTorch tensors of integers, which a TensorView has no type for.
#pragma once

#include <bit>
#include <span>

#include "arrays.h"

namespace nybble::python {

/// The memory of `tensor` as `T`s, each made of whole elements of `element_bytes`. It must be on the device of the
/// tensor `beside`, or without one on the CPU.
template <class T>
std::span<T> integers_of(const char* op, const char* name, nb::handle tensor, nb::handle beside = {},
                         std::size_t element_bytes = sizeof(T)) {
  const auto attribute = [](nb::handle object, const char* key) {
    return nb::getattr(object, nb::steal(PyUnicode_InternFromString(key)));
  };
  if (beside ? !attribute(tensor, "device").equal(attribute(beside, "device"))
             : !attribute(tensor, "is_cpu").is(Py_True)) {
    throw ValueError(op, ": ", name, " is on device ", nb::str(attribute(tensor, "device")).c_str(), ", expected ",
                     beside ? nb::str(attribute(beside, "device")).c_str() : "cpu");
  }
  const auto address = nb::cast<std::uintptr_t>(attribute(tensor, "data_ptr")());
  const auto bytes = nb::cast<std::size_t>(attribute(tensor, "nbytes"));
  if (nb::cast<std::size_t>(attribute(tensor, "itemsize")) != element_bytes || bytes % sizeof(T) != 0 ||
      !attribute(tensor, "is_contiguous")().is(Py_True) || address % alignof(T) != 0 || (address == 0 && bytes != 0)) {
    throw TypeError(op, ": ", name, " is not a contiguous, aligned tensor of integers of ", element_bytes, " bytes");
  }
  void* data = std::bit_cast<void*>(address);
  return {static_cast<T*>(beside ? address_on_device(data) : data), bytes / sizeof(T)};
}

}  // namespace nybble::python
