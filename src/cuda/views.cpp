#include "cuda/views.h"

namespace nybble::cuda {
namespace {

static_assert(kWhole == kWholeShift && kCodes == static_cast<int>(DType::kUInt8) &&
              kFloat16 == static_cast<int>(DType::kFloat16) && kBFloat16 == static_cast<int>(DType::kBFloat16));

Encoding encoding_of(const Scheme& scheme) {
  return {.format = static_cast<int>(scheme.format),
          .scale_format = scheme.scale_format ? static_cast<int>(*scheme.scale_format) : kAbsent,
          .across_shift = shift_of(scheme.block.across),
          .along_shift = shift_of(scheme.block.along),
          .global_form = kAbsent,
          .line_major = 1};
}

Encoded plain(const QuantizedMatrix& m) {
  const bool by_rows = m.axis == Axis::kRow;
  Encoded result{encoding_of(m.scheme), {.codes = m.codes, .pitch = m.row_bytes, .scales = m.scales}};
  result.encoding.line_major = by_rows ? 1 : 0;
  QuantizedView& view = result.view;
  view.lines = view.stored_lines = by_rows ? m.rows : m.cols;
  view.depth = view.stored_depth = by_rows ? m.cols : m.rows;
  view.scale_lines = by_rows ? m.scale_rows : m.scale_cols;
  view.scale_blocks = by_rows ? m.scale_cols : m.scale_rows;
  view.scale_line_stride = by_rows ? m.scale_cols : 1;
  view.scale_block_stride = by_rows ? 1 : m.scale_cols;
  return result;
}

}  // namespace

Encoded packed(const Scheme& scheme, Index lines, Index depth) {
  const PackedLayout layout(scheme, lines, depth);
  Encoded result{encoding_of(scheme),
                 {.pitch = layout.pitch,
                  .lines = lines,
                  .depth = depth,
                  .stored_lines = layout.stored_lines,
                  .stored_depth = layout.stored_depth,
                  .scale_lines = layout.scale_lines,
                  .scale_blocks = layout.scale_blocks,
                  .scale_line_stride = layout.scale_line_stride,
                  .scale_block_stride = layout.scale_block_stride}};
  result.encoding.swizzled = layout.swizzled ? 1 : 0;
  return result;
}

Encoded encoded(const QuantizedTensor& q, Index part, Index parts) {
  const QuantizedShapes shapes = shapes_of(q.scheme, q.shape, q.axis);
  Encoded result;
  if (q.layout == Layout::kPacked) {
    result = packed(q.scheme, shapes.lines, shapes.padded[q.axis == Axis::kRow ? 1 : 0]);
    result.view.codes = q.data.as<u8>();
    result.view.scales = q.scales.data;
  } else {
    result = plain(matrix_of(q, part, parts));
  }
  if (q.global) {
    const Index count = q.global->values.count();
    result.encoding.global_form = static_cast<int>(q.global->form);
    result.encoding.global_per_line = count != 1 ? 1 : 0;
    result.view.globals = q.global->values.as<float>();
    result.view.first_line = part * result.view.lines;
    result.view.lines_per_global = std::max<Index>(shapes.lines / std::max<Index>(count, 1), 1);
  }
  result.view.scale_max = q.scheme.two_level_rule().scale_max;
  return result;
}

}  // namespace nybble::cuda
