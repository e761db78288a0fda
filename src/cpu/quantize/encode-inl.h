// Scales a tile and casts it to codes: the vector form of `numerics::saturate` and `saturate_stochastically`.
#if defined(NYBBLE_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ENCODE_INL_H
#undef NYBBLE_ENCODE_INL_H
#else
#define NYBBLE_ENCODE_INL_H
#endif

#include "cpu/quantize/rounders-inl.h"
#include "cpu/quantize/scales-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// The byte that holds the sign of each of `kChunk` elements.
template <class T>
HWY_INLINE U8s top_bytes(const T* x) {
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

/// Moves bytes from a buffer that is being filled to memory, without first reading that memory into the cache. It
/// follows a little behind, a line at a time, so that writing overlaps the work on later bytes.
class Streamer {
 public:
  HWY_INLINE void start(const u8* from, u8* to) {
    start_ = from;
    next_ = from + -std::bit_cast<std::uintptr_t>(to) % kLine;
    to_ = to;
  }

  HWY_INLINE void follow(const u8* filled) {
    if (filled - next_ >= 8 * kLine) {
      move_line();
    }
  }

  HWY_INLINE void finish(const u8* end) {
    const Index head = std::min((next_ - start_) % kLine, end - start_);
    while (end - next_ >= kLine) {
      move_line();
    }
    move_part(start_, head);
    move_part(next_, end - next_);
  }

 private:
  static constexpr Index kLine = 64;

  HWY_INLINE void move_line() {
    for (Index i = 0; i < kLine; i += kChunk, next_ += kChunk) {
      hn::Stream(hn::LoadU(kU8, next_), kU8, to_ + (next_ - start_));
    }
  }

  // Not a masked store: even its unwritten lanes are slow where they touch a streamed line.
  HWY_INLINE void move_part(const u8* from, Index count) const {
    if (count > 0) {
      std::memcpy(to_ + (from - start_), from, count);
    }
  }

  const u8* start_ = nullptr;
  const u8* next_ = nullptr;
  u8* to_ = nullptr;
};

/// A line that is only partly in `region` takes an ordinary store, as do scales. While one of those waits for memory,
/// so does every streaming store behind it.
inline void prefetch_unstreamed(const QuantizedMatrix& q, Region region) {
  const Index scale_bytes = q.scheme.scale_format ? 1 : 4;
  const Index end = region.col + region.cols;
  const bool whole_rows = region.cols == q.cols;
  for (Index row = region.row; row < region.row + region.rows; row += whole_rows ? region.rows : 1) {
    const Index last = whole_rows ? row + region.rows - 1 : row;
    for (const u8* edge : {q.codes_at(row, region.col), q.codes_at(last, end)}) {
      if (std::bit_cast<std::uintptr_t>(edge) % 64 != 0) {
        __builtin_prefetch(edge, 1);
      }
    }
    const bool new_scales = row == region.row || row >> q.row_shift != (row - 1) >> q.row_shift;
    for (Index at = q.scale_index(row, region.col) * scale_bytes;
         new_scales && at < q.scale_index(last, end - 1) * scale_bytes + 64; at += 64) {
      __builtin_prefetch(q.scales + at, 1);
    }
  }
}

template <class Rounder, bool kPacked, class T>
HWY_NOINLINE void encode_rows(const Tile<T> tile, const QuantizeTarget& target, Grid grid,
                              const TileWorkspace& workspace) {
  Rounder rounder(target, workspace);
  const QuantizedMatrix q = target.q;  // a copy, which the compiler can keep in registers across byte stores
  const numerics::FormatSpec format = numerics::spec(q.scheme.format);
  const U8s sign_bit = hn::Set(kU8, format.sign_bit());
  const Index cols = tile.region.cols;
  const Index row_bytes = kPacked ? ceil_div(cols, 2) : cols;
  u8* const first = q.codes_at(tile.region.row, tile.region.col);
  // Staged rows lie end to end, and each one overwrites what the last stored past its end.
  const bool staged = target.bypass_cache;
  const Index writable = staged ? tile.width : cols;
  u8* out = staged ? workspace.codes : first;
  Streamer streamer;
  streamer.start(out, first);

  for (Index row = 0; row < tile.region.rows; ++row, out += staged ? row_bytes : q.row_bytes) {
    rounder.start_row({tile.region.row + row, tile.region.col, 1, tile.width}, (row >> q.row_shift) * grid.cols);
    const T* x = tile.row(row);
    const std::byte* ahead = tile.next.data + row * tile.next.row_bytes;
    for (Index col = 0; col < cols; col += kChunk, ahead += kChunk * tile.next.element_bytes) {
      for (Index line = 0; line < kChunk * static_cast<Index>(sizeof(T)); line += 64) {
        __builtin_prefetch(ahead + line);
      }
      if (staged) {
        streamer.follow(out + (kPacked ? col >> 1 : col));
      }
      const U8s unsigned_codes = rounder.codes(x, col);
      const U16s tops = hn::BitCast(kU16, top_bytes(x + col));
      U8s signs = hn::BitCast(kU8, hn::ShiftRightSame(tops, kPacked ? 4 : 8 - format.bits()));
      if (!kPacked && format.specials == numerics::Specials::kNegativeZeroIsNan) {
        signs = hn::IfThenZeroElse(hn::Eq(unsigned_codes, hn::Zero(kU8)), signs);
      }
      U8s codes = hn::OrAnd(unsigned_codes, signs, sign_bit);
      if (!kPacked && format.is_integer()) {
        codes = hn::MaskedSubOr(unsigned_codes, hn::TestBit(signs, sign_bit), hn::Zero(kU8), unsigned_codes);
      }
      if constexpr (kPacked) {
        const U16s pairs = hn::BitCast(kU16, codes);
        store_up_to(hn::TruncateTo(kHalfU8, hn::Or(pairs, hn::ShiftRight<4>(pairs))), kHalfU8, out + (col >> 1),
                    (writable - col + 1) >> 1);
      } else {
        store_up_to(codes, kU8, out + col, writable - col);
      }
    }
    if (kPacked && cols % 2 != 0) {
      out[cols / 2] &= 0xF;
    }
    if (staged && (row_bytes != q.row_bytes || row + 1 == tile.region.rows)) {
      streamer.finish(out + row_bytes);
      streamer.start(out + row_bytes, first + (row + 1) * q.row_bytes);
    }
  }
}

template <class Rounder, class T>
void encode_with(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  (target.q.is_packed() ? encode_rows<Rounder, true, T> : encode_rows<Rounder, false, T>)(tile, target, grid,
                                                                                          workspace);
}

template <Multipliers kKind, class T>
void encode_by_kind(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  const Scheme& scheme = target.q.scheme;
  const bool stochastic = scheme.rounding == Rounding::kStochastic;
  using Shifting = ShiftRounder<kKind == Multipliers::kEach>;
  if constexpr (Shifting::kAvailable && sizeof(T) == 2 && kKind != Multipliers::kTwo) {
    const bool powers_of_two = scheme.rule == ScaleRule::kPow2 || scheme.scale_format == Format::kE8M0;
    if (powers_of_two && !stochastic && Shifting::arrange(scheme.format, grid.count(), workspace)) {
      encode_with<Shifting>(tile, target, grid, workspace);
      return;
    }
  }
  FloatRounder<kKind, false>::arrange(workspace.multipliers, grid.count());
  if (stochastic) {
    encode_with<FloatRounder<kKind, true>>(tile, target, grid, workspace);
  } else {
    encode_with<FloatRounder<kKind, false>>(tile, target, grid, workspace);
  }
}

/// May reorder `workspace.multipliers`.
template <class T>
void encode_tile(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  constexpr Multipliers kShortBlocks = kLanes == 16 ? Multipliers::kTwo : Multipliers::kOne;
  if (target.q.col_shift == 0) {
    encode_by_kind<Multipliers::kEach>(tile, target, grid, workspace);
  } else if (target.q.col_shift == 4) {
    encode_by_kind<kShortBlocks>(tile, target, grid, workspace);
  } else {
    encode_by_kind<Multipliers::kOne>(tile, target, grid, workspace);
  }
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
