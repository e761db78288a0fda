// Transposes the codes of a quantized tensor.
#include "core/backend.h"
#include "cpu/pieces.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/transpose.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/decode-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Packs codes down the columns instead: row `r` of `out` has rows `2r` and `2r + 1`, a byte for each column.
void pair_rows(const QuantizedMatrix& q, Region region, u8* out) {
  for (Index row = region.row; row < region.row + region.rows; ++row) {
    const u8* upper = q.codes_at(2 * row, region.col);
    const u8* lower = upper + q.row_bytes;
    const Index lower_cols = 2 * row + 1 < q.rows ? region.cols : 0;
    u8* to = out + row * q.cols + region.col;
    for (Index col = 0; col < region.cols; col += kChunk) {
      const U16s high = hn::ShiftLeft<4>(hn::BitCast(kU16, load_codes<true>(lower, col, lower_cols - col)));
      store_up_to(hn::Or(load_codes<true>(upper, col, region.cols - col), hn::BitCast(kU8, high)), kU8, to + col,
                  region.cols - col);
    }
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void transpose_codes(const Context& ctx, const QuantizedTensor& q, const QuantizedTensor& out) {
  if (q.scheme.format != Format::kE2M1) {
    copy(ctx, q.data.transposed(), out.data);
    return;
  }
  const Tensor paired = ctx.empty(out.data.transposed().shape, DType::kUInt8);
  const Index parts = q.shape.count(2);
  const Index rows = paired.shape[-2];
  auto* kernel = NYBBLE_KERNEL(pair_rows);
  for (Index part = 0; part < parts; ++part) {
    const QuantizedMatrix from = matrix_of(q, part, parts);
    for_each_piece(ctx, rows, from.cols, 1, 0.1,
                   [&](Region region) { kernel(from, region, paired.as<std::uint8_t>() + part * rows * from.cols); });
  }
  copy(ctx, paired.transposed(), out.data);
}

}  // namespace nybble::cpu
#endif
