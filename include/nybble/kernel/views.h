// Tensors as a user's kernel takes them. Indices are checked if NYBBLE_DEBUG is defined, as `debug` does.
#pragma once

#include "nybble/kernel/blocks.h"

#ifdef NYBBLE_DEBUG
#define NYBBLE_ASSERT(condition) assert(condition)
#else
#define NYBBLE_ASSERT(condition) static_cast<void>(0)
#endif

namespace nybble {

using i64 = long long;

/// An array with any strides. One with fewer dimensions gains leading ones of size 1, and one with more has its
/// leading ones merged.
template <class T, int kRank = 2>
struct View {
  T* data;
  i64 shape[kRank];
  i64 strides[kRank];  ///< in elements

  [[nodiscard]] NYBBLE_INLINE i64 rows() const { return kRank < 2 ? 1 : shape[kRank < 2 ? 0 : kRank - 2]; }
  [[nodiscard]] NYBBLE_INLINE i64 columns() const { return shape[kRank - 1]; }
  [[nodiscard]] NYBBLE_INLINE i64 size() const {
    i64 count = 1;
    for (const i64 extent : shape) {
      count *= extent;
    }
    return count;
  }

  template <class... Indices>
    requires(sizeof...(Indices) == kRank)
  NYBBLE_INLINE T& operator()(Indices... indices) const {
    const i64 index[] = {static_cast<i64>(indices)...};
    i64 offset = 0;
    NYBBLE_UNROLL
    for (int axis = 0; axis < kRank; ++axis) {
      NYBBLE_ASSERT(0 <= index[axis] && index[axis] < shape[axis]);
      offset += index[axis] * strides[axis];
    }
    return data[offset];
  }

  /// By position in row-major order.
  NYBBLE_INLINE T& operator[](i64 index) const {
    NYBBLE_ASSERT(0 <= index && index < size());
    i64 offset = 0;
    NYBBLE_UNROLL
    for (int axis = kRank - 1; axis > 0; --axis) {
      offset += index % shape[axis] * strides[axis];
      index /= shape[axis];
    }
    return data[offset + index * strides[0]];
  }

  /// The elements of a row from `column` on, with zeros past its end.
  template <int kCount>
  NYBBLE_INLINE void load_block(i64 row, i64 column, float (&values)[kCount]) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values[i] = column + i < columns() ? static_cast<float>((*this)(row, column + i)) : 0;
    }
  }
};

/// A `QuantizedTensor` of any scheme without a Hadamard transform, with its leading dimensions merged into rows.
struct QuantizedView {
  numerics::u8* data;
  void* scales;
  const float* globals;  ///< null if there is no global scale
  i64 shape[2];
  i64 row_bytes;
  i64 matrix_rows;        ///< of one matrix of a stack: no block spans two
  i64 matrix_scale_rows;  ///< 0 if the whole stack has one scale
  i64 scale_columns;
  i64 lines_per_global;
  int row_shift;  ///< log2 of the rows in a block
  int column_shift;
  float global_range;
  Format format;
  Format scale_format;  ///< unless `has_float_scales`
  GlobalForm global_form;
  bool has_float_scales;
  bool is_rowwise;

  [[nodiscard]] NYBBLE_INLINE i64 rows() const { return shape[0]; }
  [[nodiscard]] NYBBLE_INLINE i64 columns() const { return shape[1]; }

  [[nodiscard]] NYBBLE_INLINE numerics::u32 code(i64 row, i64 column) const {
    NYBBLE_ASSERT(contains(row, column));
    const numerics::u8* codes = data + row * row_bytes;
    return format == Format::kE2M1 ? codes[column / 2] >> (column % 2 * 4) & 0xFU : codes[column];
  }

  /// What multiplies the value of an element's code: its block's scale, and the global one.
  [[nodiscard]] NYBBLE_ELEMENTARY float scale(i64 row, i64 column) const {
    const i64 index = scale_index(row, column);
    const float block = has_float_scales ? static_cast<const float*>(scales)[index]
                                         : numerics::decode(scale_format, static_cast<numerics::u8*>(scales)[index]);
    if (globals == nullptr) {
      return block;
    }
    const i64 line = is_rowwise ? row : row / matrix_rows * columns() + column;
    return numerics::apply_global(block, globals[line / lines_per_global], global_form, global_range);
  }

  /// The value that `dequantize` gives.
  [[nodiscard]] NYBBLE_ELEMENTARY float load(i64 row, i64 column) const {
    return numerics::decode(format, code(row, column)) * scale(row, column);
  }

  /// Writes the scale and the codes of the row-wise block that starts at `column`, as far as the row goes.
  template <int kCount>
  NYBBLE_ELEMENTARY void store_block(i64 row, i64 column, const float (&values)[kCount], BlockScale block) const {
    static_assert(kCount % 2 == 0);
    NYBBLE_ASSERT(is_rowwise && i64{1} << column_shift == kCount && column % kCount == 0);
    if (has_float_scales) {
      static_cast<float*>(scales)[scale_index(row, column)] = numerics::from_bits(block.stored);
    } else {
      static_cast<numerics::u8*>(scales)[scale_index(row, column)] = static_cast<numerics::u8>(block.stored);
    }
    const numerics::FormatSpec element = numerics::spec(format);
    numerics::u8* codes = data + row * row_bytes;
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const bool has_second = column + i + 1 < columns();
      const numerics::u32 first = numerics::saturate(element, values[i] * block.multiplier);
      const numerics::u32 second = has_second ? numerics::saturate(element, values[i + 1] * block.multiplier) : 0;
      if (column + i >= columns()) {
        continue;
      }
      if (format == Format::kE2M1) {
        codes[(column + i) / 2] = static_cast<numerics::u8>(first | second << 4);
        continue;
      }
      codes[column + i] = static_cast<numerics::u8>(first);
      if (has_second) {
        codes[column + i + 1] = static_cast<numerics::u8>(second);
      }
    }
  }

  [[nodiscard]] NYBBLE_INLINE bool contains(i64 row, i64 column) const {
    return 0 <= row && row < rows() && 0 <= column && column < columns();
  }

  [[nodiscard]] NYBBLE_INLINE i64 scale_index(i64 row, i64 column) const {
    NYBBLE_ASSERT(contains(row, column));
    const i64 matrix = matrix_rows == rows() ? 0 : row / matrix_rows;
    const i64 scale_row = matrix * matrix_scale_rows + ((row - matrix * matrix_rows) >> row_shift);
    return scale_row * scale_columns + (column >> column_shift);
  }
};

}  // namespace nybble
