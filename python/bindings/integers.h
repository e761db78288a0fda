#pragma once

#include <bit>
#include <span>

#include "arrays.h"

namespace nybble::python {

/// Tensors hold no integers wider than a byte, so those cross as a uint8 view of their memory. Checks that `bytes` is
/// such a view, on `device`.
template <class T>
std::span<T> integers_of(const char* op, const char* name, nb::handle bytes, Device device) {
  const TensorView view = Array(op, name, bytes).view();
  if (view.device != device) {
    throw ValueError(op, ": ", name, " is on device ", view.device, ", expected ", device);
  }
  if (view.dtype != DType::kUInt8 || !view.is_contiguous() || view.count() % sizeof(T) != 0 ||
      std::bit_cast<std::uintptr_t>(view.data) % alignof(T) != 0) {
    throw TypeError(op, ": ", name, " is not a uint8 view of contiguous, aligned items of ", sizeof(T), " bytes");
  }
  return {view.as<T>(), view.count() / sizeof(T)};
}

}  // namespace nybble::python
