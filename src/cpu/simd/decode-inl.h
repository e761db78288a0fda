// Decodes a region of a quantized matrix into a small row-major buffer, for `dequantize` and for GEMM packing.
#if defined(NYBBLE_DECODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_DECODE_INL_H
#undef NYBBLE_DECODE_INL_H
#else
#define NYBBLE_DECODE_INL_H
#endif

#include "cpu/simd/pairs-inl.h"
#include "cpu/simd/shuffles-inl.h"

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

HWY_INLINE Pair widen_float16(U16s halves) {
  const hn::Rebind<Float16, hn::ScalableTag<float>> tag;
  return {widen<Float16>(hn::BitCast(tag, hn::LowerHalf(kHalfU16, halves))),
          widen<Float16>(hn::BitCast(tag, hn::UpperHalf(kHalfU16, halves)))};
}

/// For each E2M1 code, the high byte of its value in float16. The low one is zero.
HWY_INLINE U8s nibbles_to_float16(U8s codes) {
  HWY_ALIGN static constexpr auto kBytes = table_of<u8, kChunk>([](Index i) {
    return numerics::saturate(numerics::float16_spec(), numerics::decode(Format::kE2M1, i % 16)) >> 8;
  });
  return hn::TableLookupBytes(hn::Load(kU8, kBytes.data()), codes);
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
    const U16s fields = hn::And(hn::BitCast(kU16, hn::ShiftRightSame(at_top, exponent_gap_)), field_mask_);
    const auto rank = hn::BitCast(kI16, hn::Xor(hn::And(codes, rank_mask_), rank_flip_));
    const auto special = hn::RebindMask(kU16, hn::Gt(rank, last_finite_rank_));
    const U16s halves = hn::IfThenElse(special, hn::Or(fields, special_bits_), fields);
    Pair values;
    if (HWY_LIKELY(fits_float16_)) {
      values = widen_float16(halves);
    } else if (is_integer_) {
      values = {hn::ConvertTo(kF32, hn::PromoteLowerTo(kI32, at_top)),
                hn::ConvertTo(kF32, hn::PromoteUpperTo(kI32, at_top))};
    } else {  // float16 would read the top exponent as Inf or NaN, so decode half of such a value and double it
      const auto top = hn::AndNot(special, hn::Eq(hn::And(fields, hn::Set(kU16, 0x7C00)), hn::Set(kU16, 0x7C00)));
      values = widen_float16(hn::MaskedSubOr(halves, top, halves, hn::Set(kU16, 0x400))) *
               widen_float16(hn::IfThenElse(top, hn::Set(kU16, 0x4000), hn::Set(kU16, 0x3C00)));
    }
    low = values.low;
    high = values.high;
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
        fits_float16_(!f.is_integer() && (f.exponent_bits < 5 || f.specials == Specials::kIeee)),
        is_integer_(f.is_integer()) {
    if (f.specials == Specials::kNegativeZeroIsNan) {
      rank_flip_ = rank_mask_;
      rank_mask_ = hn::Set(kU16, 0xFF);
      last_finite_rank_ = hn::Set(kI16, 2 * f.sign_bit() - 2);
    }
  }

  U16s to_top_;
  U16s field_mask_;
  U16s rank_mask_;  // with `rank_flip_`, orders the codes so that Inf and NaN come last
  U16s rank_flip_;
  U16s special_bits_;
  hn::Vec<hn::ScalableTag<std::int16_t>> last_finite_rank_;
  int exponent_gap_;
  float bias_factor_;
  bool fits_float16_;
  bool is_integer_;
};

/// The factors of a region, a row at a time.
class RowFactors {
 public:
  RowFactors(const QuantizedMatrix& q, Region region, Scaling scaling, Index width)
      : q_(q),
        scales_(q),
        region_(region),
        scaling_(scaling),
        has_global_(scaling == Scaling::kAll && q.globals != nullptr) {
    const bool mid_block = q.col_shift != kWholeShift && region.col % (Index{1} << q.col_shift) != 0;
    const bool globals_vary = has_global_ && !q.one_global;
    const bool per_column = mid_block || (globals_vary && q.axis == Axis::kColumn);
    shift_ = scaling == Scaling::kNone ? kWholeShift : (per_column ? 0 : q.col_shift);
    row_shift_ = globals_vary && q.axis == Axis::kRow ? 0 : q.row_shift;
    count_ = ((region.cols - 1) >> shift_) + 1;
    range_ = has_global_ ? q.scheme.two_level_rule().range() : 0;
    factors_[0] = 1;
    std::fill(factors_ + count_, factors_ + ((width - 1) >> shift_) + 1, 0.0F);
  }

  /// Column `c` of the region has factor `c >> shift()`.
  [[nodiscard]] int shift() const { return shift_; }

  /// Takes the rows in order.
  HWY_INLINE const float* of(Index row) {
    if (scaling_ != Scaling::kNone && (row == region_.row || row >> row_shift_ != (row - 1) >> row_shift_)) {
      read(row);
      if (has_global_) {
        apply_globals(row);
      }
    }
    return factors_;
  }

 private:
  HWY_INLINE void read(Index row) {
    const Index first = q_.scale_index(row, region_.col);
    if (shift_ == q_.col_shift) {
      for (Index i = 0; i < count_; ++i) {
        factors_[i] = scales_[first + i];
      }
    } else {
      for (Index i = 0; i < count_; ++i) {
        factors_[i] = scales_[q_.scale_index(row, region_.col + i)];
      }
    }
  }

  HWY_INLINE void apply_globals(Index row) {
    const auto apply = [&](GlobalForm form, auto global_at) NYBBLE_LAMBDA {
      for (Index i = 0; i < count_; ++i) {
        factors_[i] = numerics::apply_global(factors_[i], global_at(i), form, range_);
      }
    };
    if (q_.axis == Axis::kColumn && !q_.one_global) {
      apply(q_.global_form, [&](Index i) { return q_.global(region_.col + i); });
    } else if (const auto same = [global = q_.global(row)](Index) { return global; };
               q_.global_form == GlobalForm::kAmax) {
      apply(GlobalForm::kAmax, same);  // apart, so that the usual form pays for no division
    } else {
      apply(q_.global_form, same);
    }
  }

  const QuantizedMatrix& q_;
  ScaleReader scales_;
  Region region_;
  Scaling scaling_;
  bool has_global_;
  int shift_;
  int row_shift_;
  Index count_;
  float range_;
  float factors_[kMaxDecodeWidth];
};

template <bool kPacked, bool kFactorPerColumn, class Emit>
HWY_INLINE void decode_row(const VectorDecoder& decoder, const u8* codes, Index cols, const float* factors, int shift,
                           Index width, const Emit& emit) {
  const Pair bias_factor = pair_of(decoder.bias_factor());
  const auto decode = [&](auto bytes, Index col) NYBBLE_LAMBDA {
    Pair values;
    if constexpr (kPacked) {
      values = widen_float16(hn::ShiftLeft<8>(hn::PromoteTo(kU16, bytes)));
    } else {
      decoder(bytes, values.low, values.high);
      values = values * bias_factor;
    }
    const auto factor = [&](Index at) NYBBLE_LAMBDA { return hn::Set(kF32, factors[at >> shift]); };
    emit(col, values * (kFactorPerColumn ? load_pair(factors + col) : Pair{factor(col), factor(col + kLanes)}));
  };
  for (Index col = 0; col < width; col += kChunk) {
    const U8s loaded = load_codes<kPacked>(codes, col, cols - col);
    const U8s bytes = kPacked ? nibbles_to_float16(loaded) : loaded;
    decode(hn::LowerHalf(kHalfU8, bytes), col);
    decode(hn::UpperHalf(kHalfU8, bytes), col + kPair);
  }
}

/// `emitter_of(row)(col, values)` gets each pair of `region.rows` rows of `width` values, a multiple of `kChunk`.
/// Padding is zero, except in a block with a NaN scale. `region.col` is even.
template <class EmitterOf>
HWY_INLINE void decode_pairs(const QuantizedMatrix& q, Region region, Scaling scaling, Index width,
                             const EmitterOf& emitter_of) {
  const VectorDecoder decoder(q.scheme.format);
  RowFactors all_factors(q, region, scaling, width);
  const int shift = all_factors.shift();
  for (Index row = 0; row < region.rows; ++row) {
    const float* factors = all_factors.of(region.row + row);
    const u8* codes = q.codes_at(region.row + row, region.col);
    const auto emit = emitter_of(row);
    if (q.is_packed()) {
      shift == 0 ? decode_row<true, true>(decoder, codes, region.cols, factors, shift, width, emit)
                 : decode_row<true, false>(decoder, codes, region.cols, factors, shift, width, emit);
    } else {
      shift == 0 ? decode_row<false, true>(decoder, codes, region.cols, factors, shift, width, emit)
                 : decode_row<false, false>(decoder, codes, region.cols, factors, shift, width, emit);
    }
  }
}

/// The same into a buffer.
template <class Out>
void decode_region(const QuantizedMatrix& q, Region region, Scaling scaling, Out* out, Index width) {
  decode_pairs(q, region, scaling, width, [=](Index row) NYBBLE_LAMBDA {
    return [to = out + row * width](Index col, Pair values) NYBBLE_LAMBDA {
      if constexpr (hwy::IsSame<Out, float>()) {
        store_pair(values, to + col);
      } else {  // exact, as the GEMM's plan has made sure
        hn::StoreU(hn::ConcatOdd(kU16, hn::BitCast(kU16, values.high), hn::BitCast(kU16, values.low)), kU16,
                   pointer_cast<u16>(to + col));
      }
    };
  });
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
