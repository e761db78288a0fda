// Plain tensors: a strided view of someone's memory, and a view that also keeps its memory alive.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <memory>
#include <span>

#include "nybble/error.h"

namespace nybble {

enum class DType : std::uint8_t { kFloat32, kBFloat16, kFloat16, kUInt8 };

constexpr std::int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : (dtype == DType::kUInt8 ? 1 : 2); }

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda };
  Type type = Type::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// Sizes or strides, outermost first. A negative position counts from the end.
class NYBBLE_API Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  /// Throws ShapeError for more than `kMaxRank` values.
  explicit Shape(std::span<const std::int64_t> values);
  Shape(std::initializer_list<std::int64_t> values) : Shape(std::span(values.begin(), values.size())) {}

  [[nodiscard]] int rank() const { return rank_; }
  std::int64_t& operator[](int position) { return values_[position < 0 ? position + rank_ : position]; }
  std::int64_t operator[](int position) const { return values_[position < 0 ? position + rank_ : position]; }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + rank_; }

  /// The product of all sizes but the last `omitted`.
  [[nodiscard]] std::int64_t count(int omitted = 0) const {
    std::int64_t product = 1;
    for (int i = 0; i < rank_ - omitted; ++i) {
      product *= values_[i];
    }
    return product;
  }

  bool operator==(const Shape&) const = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

struct NYBBLE_API TensorView {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;  ///< in elements; any may be zero or negative
  Device device;

  TensorView() = default;
  /// A view of row-major memory. Operations write only through arguments that are documented as outputs.
  TensorView(const void* data, DType dtype, const Shape& shape, Device device = {});
  TensorView(const float* data, const Shape& shape) : TensorView(data, DType::kFloat32, shape) {}

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
  [[nodiscard]] std::int64_t count() const { return shape.count(); }
  [[nodiscard]] std::int64_t nbytes() const { return count() * size_of(dtype); }
  [[nodiscard]] bool is_contiguous() const;
  /// The same memory with the last two dimensions exchanged.
  [[nodiscard]] TensorView transposed() const;
  /// Entry `index` of the first dimension.
  [[nodiscard]] TensorView operator[](std::int64_t index) const;
};

/// Copies of a Tensor share its memory. One without an owner borrows it.
struct Tensor : TensorView {
  std::shared_ptr<void> owner;
};

NYBBLE_API std::ostream& operator<<(std::ostream& out, DType dtype);
NYBBLE_API std::ostream& operator<<(std::ostream& out, Device device);
NYBBLE_API std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace nybble
