// Scales a tile and casts it to codes: the vector form of `numerics::saturate` and `saturate_stochastically`.
#if defined(NYBBLE_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ENCODE_INL_H
#undef NYBBLE_ENCODE_INL_H
#else
#define NYBBLE_ENCODE_INL_H
#endif

#include "cpu/quantize/scales-inl.h"
#include "nybble/numerics/random.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

class VectorEncoder {
 public:
  explicit VectorEncoder(const numerics::FormatSpec& f)
      : max_(hn::Set(kU32, numerics::to_bits(f.max))),
        min_normal_(hn::Set(kI32, static_cast<int>(f.min_exponent_field() << 23))),
        anchor_step_(hn::Set(kU32, (1U << 23) + (1U << f.mantissa_bits))),
        to_low_bits_(hn::Set(kF32, numerics::power_of_two(f.mantissa_bits - 23))),
        reciprocal_(hn::Set(kU32, (254U + f.mantissa_bits) << 23)),
        code_offset_(hn::Set(kU8, static_cast<u8>(f.min_exponent_field() << f.mantissa_bits))),
        sign_bit_(hn::Set(kU8, f.sign_bit())),
        unsigned_code_(hn::Set(kU8, f.specials == numerics::Specials::kNegativeZeroIsNan ? 0 : 0xFF)),
        mantissa_bits_(f.mantissa_bits) {}

  /// The low byte of each lane is the unsigned code, plus an offset that `finish` removes.
  [[nodiscard]] HWY_INLINE U32s nearest(F32s magnitude) const {
    const F32s clamped = clamp(magnitude);
    const U32s anchor = hn::Mul(hn::ShiftRight<23>(at_least_normal(clamped)), anchor_step_);
    return hn::BitCast(kU32, hn::MulAdd(clamped, to_low_bits_, hn::BitCast(kF32, anchor)));
  }

  [[nodiscard]] HWY_INLINE U32s stochastic(F32s magnitude, const u8* random) const {
    const F32s clamped = clamp(magnitude);
    const U32s binade = hn::And(at_least_normal(clamped), hn::Set(kU32, numerics::kInfBits));
    const F32s steps = hn::Mul(clamped, hn::BitCast(kF32, hn::Sub(reciprocal_, binade)));
    const F32s noise = hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(kQuarterU8, random)));
    const I32s whole_steps = hn::ConvertInRangeTo(kI32, hn::MulAdd(noise, hn::Set(kF32, 0x1p-8F), steps));
    return hn::Add(hn::BitCast(kU32, whole_steps), hn::ShiftRightSame(binade, 23 - mantissa_bits_));
  }

  /// Narrows four results to bytes, and gives them the signs of the `kChunk` elements at `x`.
  template <class T>
  [[nodiscard]] HWY_INLINE U8s finish(const U32s (&lanes)[4], const T* x) const {
    const U8s codes = hn::Sub(hn::OrderedTruncate2To(kU8, hn::OrderedTruncate2To(kU16, lanes[0], lanes[1]),
                                                     hn::OrderedTruncate2To(kU16, lanes[2], lanes[3])),
                              code_offset_);
    const auto negative = hn::RebindMask(kU8, hn::IsNegative(hn::BitCast(kI8, top_bytes(x))));
    return hn::MaskedAddOr(codes, hn::AndNot(hn::Eq(codes, unsigned_code_), negative), codes, sign_bit_);
  }

 private:
  [[nodiscard]] HWY_INLINE F32s clamp(F32s magnitude) const {
    return hn::BitCast(kF32, hn::Min(hn::BitCast(kU32, magnitude), max_));
  }

  [[nodiscard]] HWY_INLINE U32s at_least_normal(F32s magnitude) const {
    return hn::BitCast(kU32, hn::Max(hn::BitCast(kI32, magnitude), min_normal_));
  }

  template <class T>
  static HWY_INLINE U8s top_bytes(const T* x) {
    const auto top_halves = [words = pointer_cast<const u16>(x)](Index half) HWY_ATTR {
      if constexpr (sizeof(T) == 2) {
        return hn::BitCast(kU8, hn::LoadU(kU16, words + half * 2 * kLanes));
      } else {
        const u16* at = words + half * 4 * kLanes;
        return hn::BitCast(kU8, hn::ConcatOdd(kU16, hn::LoadU(kU16, at + 2 * kLanes), hn::LoadU(kU16, at)));
      }
    };
    return hn::ConcatOdd(kU8, top_halves(1), top_halves(0));
  }

  U32s max_;
  I32s min_normal_;
  U32s anchor_step_;
  F32s to_low_bits_;
  U32s reciprocal_;
  U8s code_offset_;
  U8s sign_bit_;
  U8s unsigned_code_;  // the code that never takes a sign: zero in FNUZ, and none otherwise
  int mantissa_bits_;
};

/// One random byte for each of `width` elements of a row of the tile.
HWY_NOINLINE inline void draw_row(const QuantizeTarget& target, Index row, Index col, Index width,
                                  u32* HWY_RESTRICT out) {
  const auto first = static_cast<u32>(col / numerics::kElementsPerDraw);
  const auto count = static_cast<u32>(round_up(width / numerics::kElementsPerDraw, kLanes));
  const numerics::u64 seed = target.seed;
  const auto stream = static_cast<u32>(target.q.axis);
  const numerics::u64 place = target.first_row + row;
  for (u32 i = 0; i < count; ++i, out += 4) {
    const numerics::Random128 bits = numerics::rounding_bits(seed, stream, place, first + i);
    out[0] = bits.x;
    out[1] = bits.y;
    out[2] = bits.z;
    out[3] = bits.w;
  }
}

template <bool kPerColumn, bool kPacked, bool kStochastic, class T>
HWY_NOINLINE void encode_rows(const Tile<T> tile, const QuantizeTarget& target, Grid grid,
                              const TileWorkspace& workspace) {
  const QuantizedMatrix& q = target.q;
  const VectorEncoder encoder(numerics::spec(q.scheme.format));
  const Index cols = tile.region.cols;
  const int shift = q.col_shift;
  const u8* random = pointer_cast<const u8>(workspace.random);
  for (Index row = 0; row < tile.region.rows; ++row) {
    if constexpr (kStochastic) {
      draw_row(target, tile.region.row + row, tile.region.col, tile.width, workspace.random);
    }
    const T* x = tile.row(row);
    const float* multipliers = workspace.multipliers + (row >> q.row_shift) * grid.cols;
    const std::byte* ahead = tile.next.data + row * tile.next.row_bytes;
    u8* out = q.codes_at(tile.region.row + row, tile.region.col);
    for (Index col = 0; col < cols; col += kChunk, ahead += kChunk * tile.next.element_bytes) {
      for (Index line = 0; line < kChunk * static_cast<Index>(sizeof(T)); line += 64) {
        __builtin_prefetch(ahead + line, 0, 2);
      }
      U32s lanes[4];
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) {
        const Index at = col + i * kLanes;
        const F32s multiplier =
            kPerColumn ? hn::LoadU(kF32, multipliers + at) : hn::Set(kF32, multipliers[at >> shift]);
        const F32s magnitude = hn::Mul(hn::Abs(load_floats(x + at)), multiplier);
        lanes[i] = kStochastic ? encoder.stochastic(magnitude, random + at) : encoder.nearest(magnitude);
      }
      const U8s codes = encoder.finish(lanes, x + col);
      if constexpr (kPacked) {
        const U16s pairs = hn::BitCast(kU16, codes);
        store_up_to(hn::TruncateTo(kHalfU8, hn::Or(pairs, hn::ShiftRight<4>(pairs))), kHalfU8, out + col / 2,
                    (cols - col + 1) / 2);
      } else {
        store_up_to(codes, kU8, out + col, cols - col);
      }
    }
  }
}

template <class T>
void encode_tile(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  static constexpr decltype(&encode_rows<false, false, false, T>) kVariants[2][2][2] = {
      {{encode_rows<false, false, false, T>, encode_rows<false, false, true, T>},
       {encode_rows<false, true, false, T>, encode_rows<false, true, true, T>}},
      {{encode_rows<true, false, false, T>, encode_rows<true, false, true, T>},
       {encode_rows<true, true, false, T>, encode_rows<true, true, true, T>}}};
  const QuantizedMatrix& q = target.q;
  kVariants[q.col_shift == 0][q.is_packed()][q.scheme.rounding == Rounding::kStochastic](tile, target, grid, workspace);
}

/// Replaces each byte code of the tile by `recode(x, multiplier, code)`, for the rare cases that are not the usual
/// cast.
template <class T, class Recode>
HWY_NOINLINE void recode_tile(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid, const float* multipliers,
                              Recode recode) {
  const Index cols = tile.region.cols;
  const Index run = std::min(Index{1} << q.col_shift, cols);
  for (Index row = 0; row < tile.region.rows; ++row) {
    const T* x = tile.row(row);
    const float* of_row = multipliers + (row >> q.row_shift) * grid.cols;
    u8* HWY_RESTRICT out = q.codes_at(tile.region.row + row, tile.region.col);
    for (Index start = 0; start < cols; start += run) {
      const float multiplier = of_row[start >> q.col_shift];
      for (Index col = start; col < std::min(start + run, cols); ++col) {
        out[col] = static_cast<u8>(recode(element(x, col), multiplier, out[col]));
      }
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
