// Tensors as kernels take them.
#pragma once

#include <bit>

#include "core/matrix.h"
#include "core/packed_layout.h"
#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

inline PlainView view_of(const Matrix& x) { return {x.data, x.rows, x.cols, x.row_stride, x.col_stride}; }

inline bool is_aligned(const void* address) { return std::bit_cast<std::uintptr_t>(address) % 16 == 0; }

/// The compile-time and the run-time half of a quantized matrix.
struct Encoded {
  Encoding encoding{};
  QuantizedView view{};
};

/// One of `parts` matrices of `q`, as in `matrix_of`, in either layout.
Encoded encoded(const QuantizedTensor& q, Index part = 0, Index parts = 1);

/// The packed layout of a matrix, with no memory yet.
Encoded packed(const Scheme& scheme, Index lines, Index depth);

}  // namespace nybble::cuda
