// Decodes a region of a quantized matrix into a small row-major buffer, for `dequantize` and for GEMM packing.
#if defined(NYBBLE_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_DECODE_INL_H
#undef NYBBLE_DECODE_INL_H
#else
#define NYBBLE_DECODE_INL_H
#endif

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// The widest region that `decode_region` takes.
inline constexpr Index kMaxDecodeWidth = 1024;

/// `kChunk` codes, one a byte, of which only `count` are read and the rest are zero.
template <bool kPacked>
HWY_INLINE U8s load_codes(const u8* row, Index col, Index count) {
  const bool whole = count >= kChunk;
  const Index present = std::max<Index>(count, 0);
  if constexpr (kPacked) {
    const auto pairs =
        HWY_LIKELY(whole) ? hn::LoadU(kHalfU8, row + col / 2) : hn::LoadN(kHalfU8, row + col / 2, ceil_div(present, 2));
    const U16s wide = hn::PromoteTo(kU16, pairs);
    const U8s codes = hn::BitCast(kU8, hn::And(hn::Or(wide, hn::ShiftLeft<4>(wide)), hn::Set(kU16, 0x0F0F)));
    return HWY_LIKELY(whole) ? codes : hn::IfThenElseZero(hn::FirstN(kU8, present), codes);
  } else {
    return HWY_LIKELY(whole) ? hn::LoadU(kU8, row + col) : hn::LoadN(kU8, row + col, present);
  }
}

/// Moves a code's fields to where float16 has them and lets the hardware's float16 conversion, which handles
/// subnormals at full speed, do the rest. One multiplication then corrects the bias.
class VectorDecoder {
 public:
  explicit VectorDecoder(Format format) : VectorDecoder(numerics::spec(format)) {}

  /// Gives `2 * kLanes` values, each `bias_factor()` times too small.
  HWY_INLINE void operator()(hn::Vec<hn::Half<hn::ScalableTag<u8>>> bytes, F32s& low, F32s& high) const {
    const U16s codes = hn::PromoteTo(kU16, bytes);
    const auto at_top = hn::BitCast(kI16, hn::Mul(codes, to_top_));
    if (HWY_UNLIKELY(is_integer_)) {
      low = hn::ConvertTo(kF32, hn::PromoteLowerTo(kI32, at_top));
      high = hn::ConvertTo(kF32, hn::PromoteUpperTo(kI32, at_top));
      return;
    }
    const U16s fields = hn::And(hn::BitCast(kU16, hn::ShiftRightSame(at_top, exponent_gap_)), field_mask_);
    const auto rank = hn::BitCast(kI16, hn::Xor(hn::And(codes, rank_mask_), rank_flip_));
    const auto special = hn::RebindMask(kU16, hn::Gt(rank, last_finite_rank_));
    const U16s halves = hn::IfThenElse(special, hn::Or(fields, special_bits_), fields);
    if (HWY_UNLIKELY(top_exponent_is_finite_)) {
      // Float16 would read these as Inf or NaN, so decode half of each and double it.
      const auto top = hn::AndNot(special, hn::Eq(hn::And(fields, hn::Set(kU16, 0x7C00)), hn::Set(kU16, 0x7C00)));
      F32s factor_low;
      F32s factor_high;
      convert(hn::MaskedSubOr(halves, top, halves, hn::Set(kU16, 0x400)), low, high);
      convert(hn::IfThenElse(top, hn::Set(kU16, 0x4000), hn::Set(kU16, 0x3C00)), factor_low, factor_high);
      low = hn::Mul(low, factor_low);
      high = hn::Mul(high, factor_high);
    } else {
      convert(halves, low, high);
    }
  }

  [[nodiscard]] float bias_factor() const { return bias_factor_; }

 private:
  using Specials = numerics::Specials;

  explicit VectorDecoder(const numerics::FormatSpec& f)
      : to_top_(hn::Set(kU16, 1 << (16 - f.bits()))),
        field_mask_(hn::Set(kU16, 0x8000 | ((f.sign_bit() - 1) << (10 - f.mantissa_bits)))),
        rank_mask_(hn::Set(kU16, f.sign_bit() - 1)),
        rank_flip_(hn::Zero(kU16)),
        special_bits_(hn::Set(kU16, f.specials == Specials::kIeee ? 0x7C00 : 0x7E00)),
        last_finite_rank_(hn::Set(kI16, std::min(f.first_special_code(), 0x100U) - 1)),
        exponent_gap_(5 - f.exponent_bits),
        bias_factor_(numerics::power_of_two(f.is_integer() ? -7 - f.bias - f.mantissa_bits : 15 - f.bias)),
        top_exponent_is_finite_(f.exponent_bits == 5 && f.specials != Specials::kIeee),
        is_integer_(f.is_integer()) {
    if (f.specials == Specials::kNegativeZeroIsNan) {
      rank_flip_ = rank_mask_;
      rank_mask_ = hn::Set(kU16, 0xFF);
      last_finite_rank_ = hn::Set(kI16, 2 * f.sign_bit() - 2);
    }
  }

  static HWY_INLINE void convert(U16s halves, F32s& low, F32s& high) {
    const hn::Rebind<Float16, hn::ScalableTag<float>> tag;
    low = widen<Float16>(hn::BitCast(tag, hn::LowerHalf(kHalfU16, halves)));
    high = widen<Float16>(hn::BitCast(tag, hn::UpperHalf(kHalfU16, halves)));
  }

  U16s to_top_;
  U16s field_mask_;
  U16s rank_mask_;  // with `rank_flip_`, orders the codes so that Inf and NaN come last
  U16s rank_flip_;
  U16s special_bits_;
  hn::Vec<hn::ScalableTag<std::int16_t>> last_finite_rank_;
  int exponent_gap_;
  float bias_factor_;
  bool top_exponent_is_finite_;
  bool is_integer_;
};

/// The factors of `count` columns of a row, `1 << shift` apart.
inline void read_factors(const QuantizedMatrix& q, Scaling scaling, Index row, Index col, int shift, Index count,
                         float* HWY_RESTRICT out) {
  const ScaleReader scales(q);
  const Index first = q.scale_index(row, col);
  if (shift == q.col_shift) {
    for (Index i = 0; i < count; ++i) {
      out[i] = scales[first + i];
    }
  } else {
    for (Index i = 0; i < count; ++i) {
      out[i] = scales[q.scale_index(row, col + i)];
    }
  }
  if (scaling != Scaling::kAll || q.globals == nullptr) {
    return;
  }
  const float range = q.scheme.two_level_rule().range();
  const bool by_rows = q.axis == Axis::kRow;
  const float of_row = by_rows ? q.global(row) : 0;
  for (Index i = 0; i < count; ++i) {
    out[i] = numerics::apply_global(out[i], by_rows ? of_row : q.global(col + i), q.global_form, range);
  }
}

template <bool kPacked, bool kFactorPerColumn, class Out>
HWY_INLINE void decode_row(const VectorDecoder& decoder, const u8* codes, Index cols, const float* HWY_RESTRICT factors,
                           int shift, Out* HWY_RESTRICT out, Index width) {
  const F32s bias_factor = hn::Set(kF32, decoder.bias_factor());
  const auto scaled = [&](F32s v, Index col) HWY_ATTR {
    return hn::Mul(hn::Mul(v, bias_factor),
                   kFactorPerColumn ? hn::LoadU(kF32, factors + col) : hn::Set(kF32, factors[col >> shift]));
  };
  const auto emit = [&](auto bytes, Index col) HWY_ATTR {
    F32s low;
    F32s high;
    decoder(bytes, low, high);
    low = scaled(low, col);
    high = scaled(high, col + kLanes);
    if constexpr (hwy::IsSame<Out, float>()) {
      hn::StoreU(low, kF32, out + col);
      hn::StoreU(high, kF32, out + col + kLanes);
    } else {  // exact, as the GEMM's plan has made sure
      hn::StoreU(hn::ConcatOdd(kU16, hn::BitCast(kU16, high), hn::BitCast(kU16, low)), kU16,
                 pointer_cast<u16>(out + col));
    }
  };
  for (Index col = 0; col < width; col += kChunk) {
    const U8s bytes = load_codes<kPacked>(codes, col, cols - col);
    emit(hn::LowerHalf(kHalfU8, bytes), col);
    emit(hn::UpperHalf(kHalfU8, bytes), col + 2 * kLanes);
  }
}

/// Fills `region.rows` rows of `width` values, a multiple of `kChunk`. Padding is zero, except in a block with a NaN
/// scale. `region.col` is even.
template <class Out>
void decode_region(const QuantizedMatrix& q, Region region, Scaling scaling, Out* out, Index width) {
  const VectorDecoder decoder(q.scheme.format);
  const bool globals_vary = scaling == Scaling::kAll && !q.one_global;
  const bool mid_block = q.col_shift != kWholeShift && region.col % (Index{1} << q.col_shift) != 0;
  const bool per_column =
      scaling != Scaling::kNone && (q.col_shift == 0 || mid_block || (globals_vary && q.axis == Axis::kColumn));
  const int shift = scaling == Scaling::kNone ? kWholeShift : (per_column ? 0 : q.col_shift);
  const Index factor_count = ((region.cols - 1) >> shift) + 1;
  float factors[kMaxDecodeWidth];
  factors[0] = 1;
  std::fill(factors + factor_count, factors + ((width - 1) >> shift) + 1, 0.0F);

  for (Index i = 0; i < region.rows; ++i) {
    const Index row = region.row + i;
    const bool new_block = i == 0 || (row >> q.row_shift) != ((row - 1) >> q.row_shift);
    if (scaling != Scaling::kNone && (new_block || (globals_vary && q.axis == Axis::kRow))) {
      read_factors(q, scaling, row, region.col, shift, factor_count, factors);
    }
    const u8* codes = q.codes_at(row, region.col);
    Out* to = out + i * width;
    if (q.is_packed()) {
      per_column ? decode_row<true, true>(decoder, codes, region.cols, factors, shift, to, width)
                 : decode_row<true, false>(decoder, codes, region.cols, factors, shift, to, width);
    } else {
      per_column ? decode_row<false, true>(decoder, codes, region.cols, factors, shift, to, width)
                 : decode_row<false, false>(decoder, codes, region.cols, factors, shift, to, width);
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
