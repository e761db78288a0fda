// Python arrays to tensor views and back, with no copy and without linking any framework.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>

#include <optional>

#include "nybble/names.h"
#include "nybble/tensor.h"

namespace nybble::python {

namespace nb = nanobind;

struct ExchangeTable;

/// A PyTorch tensor or NumPy array, borrowed for one call.
class Array {
 public:
  /// Throws TypeError or ValueError, naming `op` and `name`, if nybble cannot read `object`.
  Array(const char* op, const char* name, nb::handle object);

  [[nodiscard]] const TensorView& view() const { return view_; }
  [[nodiscard]] Tensor borrowed() const { return {view_, nullptr}; }

  [[nodiscard]] nb::handle object() const { return object_; }
  /// The stream on which this array's framework queues work for its GPU.
  [[nodiscard]] void* current_stream() const;

  /// Hands a tensor in host memory to the framework that this array came from.
  [[nodiscard]] nb::object wrap(const Tensor& tensor) const;

  /// For tests with a stand-in for CUDA's libraries: PyTorch's CPU tensors then count as being on GPU `device`,
  /// and their addresses get the bits of `address_tag`, so that the host cannot read them.
  static void emulate_gpu(std::optional<int> device, std::uintptr_t stream, std::uintptr_t address_tag);

 private:
  void read_exchanged(const char* op, const char* name, nb::handle object);
  void read_buffer(const char* op, const char* name, nb::handle object);

  TensorView view_;
  const ExchangeTable* table_ = nullptr;  // null for NumPy
  nb::object object_;
  nb::ndarray<nb::ro> buffer_;
};

/// The address of a PyTorch tensor's memory as C++ is to see it. It is `data`, except under `Array::emulate_gpu`.
void* address_on_device(void* data);

/// An argument that may be None.
class OptionalArray {
 public:
  OptionalArray(const char* op, const char* name, nb::handle object) {
    if (!object.is_none()) {
      array_.emplace(op, name, object);
    }
  }

  [[nodiscard]] std::optional<TensorView> view() const { return array_ ? std::optional(array_->view()) : std::nullopt; }

 private:
  std::optional<Array> array_;
};

using OptionalName = std::optional<std::string_view>;

template <class Enum>
std::optional<Enum> parse_optional(std::string_view argument, OptionalName name) {
  return name ? std::optional(parse<Enum>(argument, *name)) : std::nullopt;
}

nb::tuple to_tuple(const Shape& shape);

}  // namespace nybble::python
