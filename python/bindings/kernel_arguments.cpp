#include "kernel_arguments.h"

#include <nanobind/stl/vector.h>

#include <bit>

#include "exchange.h"

namespace nybble::python {
namespace {

using jit::Element;

/// By DLPack 1.3's codes.
Element element_of(nb::dlpack::dtype type) {
  switch (type.code) {
    case 0:
    case 1:
      return type.bits >= 8 ? jit::integer_element(type.bits / 8, type.code == 0) : Element::kOther;
    case 2:
      return type.bits == 16
                 ? Element::kFloat16
                 : (type.bits == 32 ? Element::kFloat32 : (type.bits == 64 ? Element::kFloat64 : Element::kOther));
    case 4:
      return Element::kBFloat16;
    case 6:
      return Element::kBool;
    case 10:
      return Element::kE4M3;
    case 11:
      return Element::kE4M3Fnuz;
    case 12:
      return Element::kE5M2;
    case 13:
      return Element::kE5M2Fnuz;
    case 14:
      return Element::kE8M0;
    case 15:
      return Element::kE2M3;
    case 16:
      return Element::kE3M2;
    case 17:
      return type.lanes == 2 ? Element::kUInt8 : Element::kE2M1;
    default:
      return Element::kOther;
  }
}

/// Imports a class once. `kept` is guarded by the interpreter's lock, which an import may release.
bool has_type(nb::handle object, nb::handle& kept, const char* module, const char* name) {
  if (!kept.is_valid()) {
    kept = nb::object(nb::module_::import_(module).attr(name)).release();
  }
  return object.type().is(kept);
}

/// By the codes of Python's `struct`.
Element element_of(std::string_view format, int bytes) {
  const auto is_one_of = [&](std::string_view codes) { return format.size() == 1 && codes.find(format) != codes.npos; };
  if (is_one_of("bhilqBHILQ")) {
    return jit::integer_element(bytes, is_one_of("bhilq"));
  }
  return is_one_of("efd") ? element_of({2, static_cast<std::uint8_t>(8 * bytes), 1}) : Element::kOther;
}

/// For an ordinary array of numbers. The buffer protocol is ten times quicker than NumPy's DLPack.
std::optional<jit::ArrayView> read_numpy(nb::handle object) {
  static nb::handle ndarray;
  Py_buffer buffer;
  if (!has_type(object, ndarray, "numpy", "ndarray") ||
      PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();
    return std::nullopt;
  }
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&buffer, PyBuffer_Release);
  jit::ArrayView array{.data = buffer.buf,
                       .element = element_of(buffer.format, static_cast<int>(buffer.itemsize)),
                       .is_writable = buffer.readonly == 0};
  if (array.element == Element::kOther || buffer.ndim > Shape::kMaxRank) {
    return std::nullopt;
  }
  array.shape = Shape(std::span(buffer.shape, buffer.ndim));
  array.strides = array.shape;
  for (int axis = 0; axis < buffer.ndim; ++axis) {
    if (buffer.strides[axis] % buffer.itemsize != 0) {
      return std::nullopt;
    }
    array.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return array;
}

}  // namespace

KernelArguments::KernelArguments(const std::string& kernel, const nb::tuple& objects) : kernel_(kernel) {
  values_.reserve(objects.size());
  for (const nb::handle object : objects) {
    values_.push_back(read(object));
  }
}

bool KernelArguments::leads(Device device) { return !std::exchange(device_, device_.value_or(device)); }

jit::Argument KernelArguments::read(nb::handle object) {
  if (object.is_none()) {
    return nullptr;
  }
  if (PyBool_Check(object.ptr())) {
    return object.is(Py_True);
  }
  if (PyLong_Check(object.ptr())) {
    if (std::int64_t number = 0; nb::try_cast(object, number)) {
      return number;
    }
    if (std::uint64_t number = 0; nb::try_cast(object, number)) {
      return number;
    }
    refuse<ValueError>("is an integer of more than 64 bits");
  }
  if (PyFloat_Check(object.ptr())) {
    return PyFloat_AsDouble(object.ptr());
  }
  if (const std::optional<Exchanged> found = exchange(kernel_.c_str(), "an argument", object)) {
    const jit::ArrayView array = read_dlpack(found->tensor, found->device);
    if (is_lazily_negated(object)) {
      refuse<ValueError>("is negated lazily, expected the result of resolve_neg()");
    }
    if (leads(array.device) && array.device.type == Device::Type::kCuda) {
      stream_ = current_stream_of(object, array.device.index);
    }
    return array;
  }
  if (static nb::handle type; has_type(object, type, "nybble.tensor", "QuantizedTensor")) {
    const QuantizedArray& q = quantized_.emplace_back(kernel_.c_str(), object);
    if (leads(q.tensor().device()) && q.tensor().device().type == Device::Type::kCuda) {
      stream_ = q.data().current_stream();
    }
    return q.tensor();
  }
  if (const std::optional<jit::ArrayView> array = read_numpy(object)) {
    leads({});
    return *array;
  }
  return read_unusual(object);
}

/// Python turns it into a number, bytes, or a description of an array.
jit::Argument KernelArguments::read_unusual(nb::handle object) {
  const nb::object plain = kept_.emplace_back(
      nb::module_::import_("nybble.jit._arguments").attr("plain_form")(object, kernel_.c_str(), values_.size() + 1));
  if (nb::isinstance<nb::bytes>(plain)) {
    const auto bytes = nb::borrow<nb::bytes>(plain);
    return std::span(static_cast<const std::byte*>(bytes.data()), bytes.size());
  }
  return nb::isinstance<nb::tuple>(plain) ? read_description(nb::borrow<nb::tuple>(plain)) : read(plain);
}

jit::ArrayView KernelArguments::read_description(const nb::tuple& description) {
  const auto address = [&](int field) { return std::bit_cast<void*>(nb::cast<std::uintptr_t>(description[field])); };
  auto shape = nb::cast<std::vector<std::int64_t>>(description[3]);
  auto strides = nb::cast<std::vector<std::int64_t>>(description[4]);
  const int gpu = nb::cast<int>(description[6]);
  jit::ArrayView array =
      read_dlpack({.data = address(0),
                   .ndim = static_cast<std::int32_t>(shape.size()),
                   .dtype = {nb::cast<std::uint8_t>(description[1]), nb::cast<std::uint8_t>(description[2]), 1},
                   .shape = shape.data(),
                   .strides = strides.data()},
                  gpu < 0 ? Device{} : Device{Device::Type::kCuda, gpu});
  array.is_writable = nb::cast<bool>(description[5]);
  if (leads(array.device)) {
    stream_ = address(7);
  }
  return array;
}

jit::ArrayView KernelArguments::read_dlpack(const nb::dlpack::dltensor& tensor, Device device) const {
  if (tensor.ndim > Shape::kMaxRank) {
    refuse<ShapeError>("has ", tensor.ndim, " dimensions, expected at most ", Shape::kMaxRank);
  }
  const Shape shape(std::span(tensor.shape, tensor.ndim));
  if (tensor.data == nullptr && shape.count() != 0) {
    refuse<TypeError>("has no memory of its own, expected a plain tensor");
  }
  return {
      static_cast<std::byte*>(tensor.data) + tensor.byte_offset, element_of(tensor.dtype), shape,
      tensor.strides != nullptr ? Shape(std::span(tensor.strides, tensor.ndim)) : TensorView(nullptr, shape).strides,
      device};
}

}  // namespace nybble::python
