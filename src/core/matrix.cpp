#include "core/matrix.h"

#include "nybble/numerics/hadamard.h"

namespace nybble {
namespace {

Index block_count(Index size, int block_size) { return block_size == Block::kWhole ? 1 : ceil_div(size, block_size); }

}  // namespace

std::optional<Matrix> merge_rows(const TensorView& x) {
  const int rank = x.shape.rank();
  Matrix matrix{x.as<std::byte>(), x.dtype, 1, rank == 0 ? 1 : x.shape[-1], 0, 1};
  matrix.row_stride = matrix.cols;
  if (matrix.cols > 1) {
    matrix.col_stride = x.strides[-1];
  }
  for (int i = rank - 2; i >= 0; --i) {
    if (x.shape[i] > 1 && matrix.rows == 1) {
      matrix.row_stride = x.strides[i];
    } else if (x.shape[i] > 1 && x.strides[i] != matrix.rows * matrix.row_stride && x.count() != 0) {
      return std::nullopt;
    }
    matrix.rows *= x.shape[i];
  }
  return matrix;
}

QuantizedShapes shapes_of(const Scheme& scheme, const Shape& shape, Axis axis) {
  const bool by_rows = axis == Axis::kRow;
  if (shape.rank() < (by_rows ? 1 : 2)) {
    throw ShapeError("a quantized tensor has shape ", shape, ", expected at least ",
                     by_rows ? "1 dimension" : "2 dimensions for column-wise blocks");
  }
  const int along = by_rows ? -1 : -2;
  QuantizedShapes shapes{shape, shape, shape.rank() == 1 ? Shape{1, shape[0]} : shape,
                         by_rows ? shape.count(1) : shape.count(2) * shape[-1]};
  if (scheme.hadamard) {
    shapes.padded[along] = round_up(shape[along], numerics::kHadamardRun);
  }
  shapes.data = shapes.padded;
  if (scheme.format == Format::kE2M1) {
    shapes.data[-1] = ceil_div(shapes.data[-1], 2);
  }
  if (scheme.block == Block::tensor()) {
    shapes.scales = {1, 1};
  } else {
    shapes.scales[along] = block_count(shapes.scales[along], scheme.block.along);
    shapes.scales[-3 - along] = block_count(shapes.scales[-3 - along], scheme.block.across);
  }
  return shapes;
}

bool is_mergeable(const QuantizedTensor& q) {
  return q.axis == Axis::kRow ? q.scheme.block.across <= 1 : q.scheme.is_symmetric() && q.scheme.block.along == 0;
}

QuantizedMatrix matrix_of(const QuantizedTensor& q, Index part, Index parts) {
  const bool by_rows = q.axis == Axis::kRow;
  const Block block = q.scheme.block;
  QuantizedMatrix m{.scheme = q.scheme, .axis = q.axis};
  m.rows = q.data.shape.count(1) / parts;
  m.cols = by_rows && q.scheme.hadamard ? round_up(q.shape[-1], numerics::kHadamardRun) : q.shape[-1];
  m.row_bytes = q.data.shape[-1];
  m.codes = q.data.as<std::uint8_t>() + part * m.rows * m.row_bytes;

  const bool one_scale = block == Block::tensor();
  m.scale_rows = one_scale ? 1 : q.scales.shape.count(1) / parts;
  m.scale_cols = q.scales.shape[-1];
  m.scales = q.scales.as<std::byte>() + (one_scale ? 0 : part * m.scale_rows * m.scale_cols * size_of(q.scales.dtype));
  m.row_shift = shift_of(by_rows ? block.across : block.along);
  m.col_shift = shift_of(by_rows ? block.along : block.across);

  const Index lines = by_rows ? m.rows : m.cols;
  m.first_line = part * lines;
  if (q.global) {
    const Index count = q.global->values.count();
    m.globals = q.global->values.as<float>();
    m.global_form = q.global->form;
    m.one_global = count == 1;
    m.lines_per_global = std::max<Index>(lines * parts / std::max<Index>(count, 1), 1);
  }
  return m;
}

const std::array<float, 256>& code_values(Format format) {
  static constexpr auto kTables = [] {
    std::array<std::array<float, 256>, kFormatCount> tables{};
    for (std::size_t f = 0; f < tables.size(); ++f) {
      for (unsigned code = 0; code < 256; ++code) {
        tables[f][code] = numerics::decode(static_cast<Format>(f), code);
      }
    }
    return tables;
  }();
  return kTables[static_cast<std::size_t>(format)];
}

}  // namespace nybble
