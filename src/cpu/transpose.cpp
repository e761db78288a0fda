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

void transpose_piece(const QuantizedMatrix& from, Region region, const QuantizedMatrix& to) {
  HWY_ALIGN u8 codes[kPieceSize];
  const Index width = round_up(region.cols, kPieceAlignment);
  for (Index row = 0; row < round_up(region.rows, kLanes); ++row) {
    const Index cols = row < region.rows ? region.cols : 0;
    const u8* source = from.codes_at(region.row + row, region.col);
    for (Index col = 0; col < width; col += kChunk) {
      hn::Store(
          from.is_packed() ? load_codes<true>(source, col, cols - col) : load_codes<false>(source, col, cols - col),
          kU8, codes + row * width + col);
    }
  }
  for (Index col = 0; col < region.cols; col += kLanes) {
    for (Index row = 0; row < region.rows; row += kLanes) {
      U32s square[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        square[i] = hn::PromoteTo(kU32, hn::LoadU(kQuarterU8, codes + (row + i) * width + col));
      }
      transpose_square(square);
      const Index count = region.rows - row;
      for (Index i = 0; i < std::min(kLanes, region.cols - col); ++i) {
        u8* out = to.codes_at(region.col + col + i, region.row + row);
        if (from.is_packed()) {
          const auto pairs = hn::BitCast(hn::ScalableTag<std::uint64_t>(), square[i]);
          const hn::Rebind<u8, hn::ScalableTag<std::uint64_t>> tag;
          store_up_to(hn::TruncateTo(tag, hn::Or(pairs, hn::ShiftRight<28>(pairs))), tag, out, ceil_div(count, 2));
        } else {
          store_up_to(hn::TruncateTo(kQuarterU8, square[i]), kQuarterU8, out, count);
        }
      }
    }
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void transpose_codes(const Context& ctx, const QuantizedTensor& q, const QuantizedTensor& out) {
  auto* kernel = NYBBLE_KERNEL(transpose_piece);
  const Index parts = q.shape.count(2);
  for (Index part = 0; part < parts; ++part) {
    const QuantizedMatrix from = matrix_of(q, part, parts);
    const QuantizedMatrix to = matrix_of(out, part, parts);
    for_each_piece(ctx, from.rows, from.cols, 0.5, [&](Region region) { kernel(from, region, to); });
  }
}

}  // namespace nybble::cpu
#endif
