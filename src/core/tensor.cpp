#include "nybble/tensor.h"

#include <ostream>

#include "nybble/names.h"

namespace nybble {

Shape::Shape(std::span<const std::int64_t> values) : rank_(static_cast<int>(values.size())) {
  if (values.size() > kMaxRank) {
    throw ShapeError("a tensor has ", values.size(), " dimensions, expected at most ", kMaxRank);
  }
  std::ranges::copy(values, values_.begin());
}

TensorView::TensorView(const void* data, DType dtype, const Shape& shape, Device device)
    : data(const_cast<void*>(data)), dtype(dtype), shape(shape), strides(shape), device(device) {
  std::int64_t stride = 1;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    strides[i] = stride;
    if (shape[i] < 0 || __builtin_mul_overflow(stride, std::max<std::int64_t>(shape[i], 1), &stride) ||
        stride >= std::int64_t{1} << 56) {
      throw ShapeError("shape ", shape, " has a negative size or more than 2^56 elements");
    }
  }
}

bool TensorView::is_contiguous() const {
  std::int64_t expected = 1;
  for (int i = shape.rank() - 1; i >= 0; --i) {
    if (shape[i] != 1 && strides[i] != expected) {
      return count() == 0;
    }
    expected *= shape[i];
  }
  return true;
}

TensorView TensorView::transposed() const {
  if (shape.rank() < 2) {
    throw ShapeError("transposed: the tensor has shape ", shape, ", expected at least 2 dimensions");
  }
  TensorView result = *this;
  std::swap(result.shape[-1], result.shape[-2]);
  std::swap(result.strides[-1], result.strides[-2]);
  return result;
}

TensorView TensorView::operator[](std::int64_t index) const {
  if (shape.rank() == 0 || index < 0 || index >= shape[0]) {
    throw ShapeError("index ", index, " is outside a tensor of shape ", shape);
  }
  TensorView result = *this;
  result.data = as<std::byte>() + index * strides[0] * size_of(dtype);
  result.shape = Shape(std::span(shape.begin() + 1, shape.end()));
  result.strides = Shape(std::span(strides.begin() + 1, strides.end()));
  return result;
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.type == Device::Type::kCpu ? out << "cpu" : out << "cuda:" << device.index;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int i = 0; i < shape.rank(); ++i) {
    out << (i == 0 ? "" : ", ") << shape[i];
  }
  return out << ']';
}

}  // namespace nybble
