// Codes to bfloat16 by table lookups in registers, several times faster than decoding them by arithmetic.
#if defined(NYBBLE_LOOKUP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_LOOKUP_INL_H
#undef NYBBLE_LOOKUP_INL_H
#else
#define NYBBLE_LOOKUP_INL_H
#endif

#include "cpu/gemm/code_tables.h"
#include "cpu/gemm/families-inl.h"
#include "cpu/simd/decode-inl.h"
#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

// A lookup turns one vector of codes into `kVectors` of bfloat16, in whatever order is cheapest: `source` gives the
// element behind each. Only that a 32-bit lane stays within its run of 16 elements matters, for its scale.

#if HWY_TARGET == HWY_AVX3_ZEN4
class NibbleLookup {
 public:
  static constexpr Index kVectors = 4;
  static constexpr Index source(Index vector, Index half) { return 4 * half + vector; }

  explicit NibbleLookup(Format format) : table_(twice(byte_tables(format).values.data())) {}

  HWY_INLINE void operator()(U8s codes, U32s* HWY_RESTRICT out) const {
    const U16s words = hn::BitCast(kU16, codes);
    out[0] = find(words, table_);
    out[1] = find(hn::ShiftRight<4>(words), table_);
    out[2] = find(hn::ShiftRight<8>(words), table_);
    out[3] = find(hn::ShiftRight<12>(words), table_);
  }

  /// The instruction reads five bits of an index, so a table of 16 that stands twice needs no mask.
  static HWY_INLINE U16s twice(const u16* table) {
    return U16s{_mm512_maskz_broadcast_i64x4(0xFF, hn::LoadU(kHalfU16, table).raw)};
  }
  static HWY_INLINE U32s find(U16s indices, U16s table) {
    return U32s{_mm512_permutexvar_epi16(indices.raw, table.raw)};
  }

 private:
  U16s table_;
};

class ByteLookup {
 public:
  static constexpr Index kVectors = 2;
  static constexpr Index source(Index vector, Index half) { return half / 8 * 16 + vector * 8 + half % 8; }

  explicit ByteLookup(Format format) : ByteLookup(byte_tables(format), numerics::spec(format)) {}

  HWY_INLINE void operator()(U8s codes, U32s* HWY_RESTRICT out) const {
    U8s low;
    U8s high;
    const auto find = [&](U8s indices) NYBBLE_LAMBDA {
      low = U8s{_mm512_permutex2var_epi8(low_[0].raw, indices.raw, low_[1].raw)};
      high = hn::OrAnd(U8s{_mm512_permutex2var_epi8(high_[0].raw, indices.raw, high_[1].raw)}, codes, sign_);
    };
    if (HWY_LIKELY(has_negative_zero_)) {
      find(codes);
    } else {
      find(is_integer_ ? hn::BitCast(kU8, hn::Abs(hn::BitCast(kI8, codes))) : codes);
      const auto only_sign = hn::Eq(codes, hn::Set(kU8, only_sign_));
      low = hn::IfThenElse(only_sign, hn::Set(kU8, only_sign_value_ & 0xFF), low);
      high = hn::IfThenElse(only_sign, hn::Set(kU8, only_sign_value_ >> 8), high);
    }
    out[0] = hn::BitCast(kU32, hn::InterleaveLower(kU8, low, high));
    out[1] = hn::BitCast(kU32, hn::InterleaveUpper(kU8, low, high));
  }

 private:
  ByteLookup(const ByteTables& tables, const numerics::FormatSpec& format)
      : low_{hn::LoadU(kU8, tables.low.data()), hn::LoadU(kU8, &tables.low[64])},
        high_{hn::LoadU(kU8, tables.high.data()), hn::LoadU(kU8, &tables.high[64])},
        sign_(hn::Set(kU8, format.sign_bit() & 0x80)),
        only_sign_(format.sign_bit()),
        only_sign_value_(numerics::to_bfloat16(numerics::decode(format, only_sign_))),
        has_negative_zero_(only_sign_value_ == 0x8000),
        is_integer_(format.is_integer()) {}

  U8s low_[2];
  U8s high_[2];
  U8s sign_;
  u8 only_sign_;  // the code that is -0, NaN, or the lowest integer
  u16 only_sign_value_;
  bool has_negative_zero_;
  bool is_integer_;
};

/// E2M1 codes times FP8 scales for blocks of 16, or of 32, in order. Each scale has a table of its own.
template <Index kBlock>
void look_up_scaled(const QuantizedMatrix& q, const Region region, BFloat16* HWY_RESTRICT out, Index width) {
  const ScaledTables& tables = scaled_tables(q.scheme.scale_format.value_or(Format::kE8M0));
  const U16s halves = hn::Iota(kU16, 0);
  const U16s sources = hn::Or(hn::ShiftRight<1>(halves), hn::ShiftLeft<6>(hn::And(halves, hn::Set(kU16, 1))));
  const U8s second_block = hn::ShiftLeft<1>(hn::And(hn::Iota(kU8, 0), hn::Set(kU8, 8)));
  // In locals, because any store might change `q` for all that the compiler knows.
  const u8* codes = q.codes_at(region.row, region.col);
  const u8* first_scales = pointer_cast<const u8>(q.scales) + q.scale_index(0, region.col);
  const auto [row_bytes, scale_cols, row_shift] = std::array<Index, 3>{q.row_bytes, q.scale_cols, q.row_shift};
  for (Index row = region.row; row < region.row + region.rows; ++row, out += width, codes += row_bytes) {
    const u8* scales = first_scales + (row >> row_shift) * scale_cols;
    const auto decode = [&](U8s pairs, Index col, Index count) NYBBLE_LAMBDA {
      U8s even = pairs;
      U8s odd = hn::BitCast(kU8, hn::ShiftRight<4>(hn::BitCast(kU16, pairs)));
      if constexpr (kBlock == 16) {
        even = hn::OrAnd(second_block, even, hn::Set(kU8, 15));
        odd = hn::OrAnd(second_block, odd, hn::Set(kU8, 15));
      }
#pragma GCC unroll 4
      for (Index i = 0; i < count; i += 32, scales += 32 / kBlock) {
        const U16s from = hn::Add(sources, hn::Set(kU16, i / 2));
        const U16s table = kBlock == 16 ? hn::Combine(kU16, hn::Load(kHalfU16, tables[scales[1]].data()),
                                                      hn::Load(kHalfU16, tables[scales[0]].data()))
                                        : NibbleLookup::twice(tables[scales[0]].data());
        hn::Store(NibbleLookup::find(U16s{_mm512_permutex2var_epi8(even.raw, from.raw, odd.raw)}, table), kU32,
                  pointer_cast<u32>(out + col + i));
      }
    };
    Index col = 0;
    for (; col + 128 <= region.cols; col += 128) {
      decode(hn::LoadU(kU8, codes + col / 2), col, 128);
    }
    if (col < region.cols) {
      decode(hn::LoadN(kU8, codes + col / 2, (region.cols - col) / 2), col, region.cols - col);
    }
    for (col = region.cols; col < width; col += 32) {
      hn::Store(hn::Zero(kU32), kU32, pointer_cast<u32>(out + col));
    }
  }
}

/// Codes of a byte each, in order, times a scale for each run of at least 32.
template <bool kScaled>
void look_up_bytes(const QuantizedMatrix q, const Region region, BFloat16* HWY_RESTRICT out, Index width) {
  const ByteLookup lookup(q.scheme.format);
  const ScaleReader scales(q);
  const hn::ScalableTag<std::uint64_t> eights;
  HWY_ALIGN static constexpr std::uint64_t kOrder[] = {0, 4, 1, 5, 2, 6, 3, 7};  // undoes the lookup's
  const auto order = hn::SetTableIndices(eights, kOrder);
  for (Index row = region.row; row < region.row + region.rows; ++row, out += width) {
    const u8* codes = q.codes_at(row, region.col);
    for (Index col = 0; col < width; col += 64) {
      U32s values[2];
      const U8s bytes = load_codes<false>(codes, col, region.cols - col);
      lookup(hn::BitCast(kU8, hn::TableLookupLanes(hn::BitCast(eights, bytes), order)), values);
      for (Index i = 0; i < 2; ++i) {
        if (const Index first = col + 32 * i; kScaled && first < region.cols) {  // exact, as the plan has made sure
          const F32s scale = hn::Set(kF32, scales[q.scale_index(row, region.col + first)]);
          const F32s even = hn::Mul(hn::BitCast(kF32, hn::ShiftLeft<16>(values[i])), scale);
          const F32s odd = hn::Mul(hn::BitCast(kF32, hn::And(values[i], hn::Set(kU32, 0xFFFF0000))), scale);
          values[i] = hn::BitCast(kU32, hn::OddEven(hn::BitCast(kU16, odd),
                                                    hn::BitCast(kU16, hn::ShiftRight<16>(hn::BitCast(kU32, even)))));
        }
        hn::Store(values[i], kU32, pointer_cast<u32>(out + col + 32 * i));
      }
    }
  }
}

/// `decode_region`, if there is a lookup for it.
inline bool look_up_region(const QuantizedMatrix& q, Region region, Scaling scaling, BFloat16* out, Index width) {
  if (q.is_packed()) {
    const bool fits = scaling == Scaling::kBlock && q.scheme.scale_format && (q.col_shift == 4 || q.col_shift == 5) &&
                      region.col % 32 == 0 && region.cols % 32 == 0;
    if (fits) {
      (q.col_shift == 4 ? look_up_scaled<16> : look_up_scaled<32>)(q, region, out, width);
    }
    return fits;
  }
  const bool fits = scaling == Scaling::kNone || (q.col_shift >= 5 && region.col % 32 == 0);
  if (fits) {
    (scaling == Scaling::kNone ? look_up_bytes<false> : look_up_bytes<true>)(q, region, out, width);
  }
  return fits;
}
#else
class NibbleLookup {
 public:
  static constexpr Index kVectors = 4;
  static constexpr Index source(Index vector, Index half) {
    return half / 4 * 16 + vector % 2 * 8 + half % 4 * 2 + vector / 2;
  }

  explicit NibbleLookup(Format format)
      : low_(hn::LoadDup128(kU8, byte_tables(format).low.data())),
        high_(hn::LoadDup128(kU8, byte_tables(format).high.data())) {}

  HWY_INLINE void operator()(U8s codes, U32s* HWY_RESTRICT out) const {
    // Interleaving spreads each half of 16 bytes over all of them, so give either half some of both blocks.
    const U8s mixed = hn::BitCast(kU8, hn::Per4LaneBlockShuffle<3, 1, 2, 0>(hn::BitCast(kU32, codes)));
    for (const U8s nibbles : {hn::And(mixed, hn::Set(kU8, 15)), hn::ShiftRight<4>(mixed)}) {
      const U8s low = hn::TableLookupBytes(low_, nibbles);
      const U8s high = hn::TableLookupBytes(high_, nibbles);
      *out++ = hn::BitCast(kU32, hn::InterleaveLower(kU8, low, high));
      *out++ = hn::BitCast(kU32, hn::InterleaveUpper(kU8, low, high));
    }
  }

 private:
  U8s low_;
  U8s high_;
};

inline bool look_up_region(const QuantizedMatrix& /*q*/, Region /*region*/, Scaling /*scaling*/, BFloat16* /*out*/,
                           Index /*width*/) {
  return false;
}
#endif

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
