// Tensors as kernels see them: two-dimensional, with every size worked out.
#pragma once

#include <bit>

#include "core/arithmetic.h"
#include "nybble/quantized_tensor.h"

namespace nybble {

struct Region {
  Index row = 0;
  Index col = 0;
  Index rows = 0;
  Index cols = 0;
};

struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::kFloat32;
  Index rows = 0;
  Index cols = 0;
  Index row_stride = 0;
  Index col_stride = 1;

  [[nodiscard]] std::byte* at(Index row, Index col) const {
    return data + (row * row_stride + col * col_stride) * size_of(dtype);
  }
  [[nodiscard]] Matrix transposed() const { return {data, dtype, cols, rows, col_stride, row_stride}; }
  [[nodiscard]] Matrix slice(Index first_row, Index count) const {
    return {at(first_row, 0), dtype, count, cols, row_stride, col_stride};
  }
};

/// `x` with all dimensions but the last merged into rows, if its strides allow that without a copy.
std::optional<Matrix> merge_rows(const TensorView& x);

/// For a tensor that is known to allow it.
inline Matrix matrix_of(const TensorView& x) { return merge_rows(x).value(); }  // NOLINT(*-unchecked-optional-access)

/// A shift that takes every index to block 0.
inline constexpr int kWholeShift = 62;

constexpr int shift_of(int block_size) {
  return block_size == Block::kWhole ? kWholeShift : std::countr_zero(static_cast<unsigned>(block_size));
}

struct QuantizedMatrix {
  Scheme scheme;
  Axis axis = Axis::kRow;
  Index rows = 0;  ///< as stored, so with a Hadamard transform's padding
  Index cols = 0;
  std::uint8_t* codes = nullptr;
  Index row_bytes = 0;

  std::byte* scales = nullptr;
  Index scale_rows = 0;
  Index scale_cols = 0;
  int row_shift = 0;  ///< element (r, c) has scale (r >> row_shift, c >> col_shift)
  int col_shift = 0;

  float* globals = nullptr;  ///< null if there is no global scale
  GlobalForm global_form = GlobalForm::kMultiplier;
  Index first_line = 0;  ///< of this matrix in its stack
  Index lines_per_global = 1;
  bool one_global = true;

  [[nodiscard]] bool is_packed() const { return scheme.format == Format::kE2M1; }
  [[nodiscard]] std::uint8_t* codes_at(Index row, Index col) const {
    return codes + row * row_bytes + (is_packed() ? col / 2 : col);
  }
  [[nodiscard]] std::uint8_t code(Index row, Index col) const {
    return is_packed() ? (*codes_at(row, col) >> (col % 2 * 4)) & 0xF : *codes_at(row, col);
  }
  [[nodiscard]] Index scale_index(Index row, Index col) const {
    return (row >> row_shift) * scale_cols + (col >> col_shift);
  }
  [[nodiscard]] float global(Index line) const {
    return globals[one_global ? 0 : (first_line + line) / lines_per_global];
  }
};

/// The shapes of the parts of a quantized tensor.
struct QuantizedShapes {
  Shape padded;  ///< in elements
  Shape data;
  Shape scales;
  Index lines;  ///< over the whole stack
};

QuantizedShapes shapes_of(const Scheme& scheme, const Shape& shape, Axis axis);

/// Whether no block of `q` cares where one matrix of its stack ends, so that the stack can be read as one matrix.
bool is_mergeable(const QuantizedTensor& q);

/// One of `parts` equal runs of the rows of `q`. `parts` is the number of its matrices, or 1 if it is mergeable.
QuantizedMatrix matrix_of(const QuantizedTensor& q, Index part = 0, Index parts = 1);

/// The fewest parts that `q` can be read in.
inline Index part_count(const QuantizedTensor& q) { return is_mergeable(q) ? 1 : q.shape.count(2); }

/// Which scales decoded values include. A GEMM applies the others to its sums.
enum class Scaling : std::uint8_t { kNone, kBlock, kAll };

/// The value of every code of `format`.
const std::array<float, 256>& code_values(Format format);

/// Reads block scales as float32, whatever their format.
class ScaleReader {
 public:
  explicit ScaleReader(const QuantizedMatrix& q)
      : scales_(q.scales), values_(q.scheme.scale_format ? code_values(*q.scheme.scale_format).data() : nullptr) {}

  float operator[](Index index) const {
    return values_ != nullptr ? values_[static_cast<const std::uint8_t*>(scales_)[index]]
                              : static_cast<const float*>(scales_)[index];
  }

 private:
  const void* scales_;
  const float* values_;
};

}  // namespace nybble
