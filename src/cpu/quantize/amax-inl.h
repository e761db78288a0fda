// Amaxes of a tile. They compare bit patterns: as integers NaN > Inf > finite, whereas a float maximum may drop NaN.
#if defined(NYBBLE_AMAX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_AMAX_INL_H
#undef NYBBLE_AMAX_INL_H
#else
#define NYBBLE_AMAX_INL_H
#endif

#include <atomic>

#include "cpu/quantize/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Magnitudes in 32-bit words: one float32, or two bfloat16 that are compared half by half.
template <class T>
struct Magnitudes {
  static constexpr bool kPairs = sizeof(T) == 2;
  static constexpr Index kPerVector = HWY_MAX_BYTES / sizeof(T);

  using Tag = hn::ScalableTag<hwy::MakeUnsigned<T>>;

  /// Clears the signs, and all but the first `count` elements.
  static HWY_INLINE U32s mask(Index count = kPerVector) {
    const auto magnitude = hn::Set(Tag(), hwy::LimitsMax<hwy::MakeSigned<T>>());
    return hn::BitCast(kU32, hn::IfThenElseZero(hn::FirstN(Tag(), std::clamp<Index>(count, 0, kPerVector)), magnitude));
  }

  static HWY_INLINE U32s load(const T* x, U32s kept) {
    return hn::And(hn::BitCast(kU32, hn::LoadU(Tag(), pointer_cast<const hwy::MakeUnsigned<T>>(x))), kept);
  }

  // Signed, which is the same here and exists on more targets.
  static HWY_INLINE U32s max(U32s a, U32s b) {
    const hn::ScalableTag<hwy::MakeSigned<T>> tag;
    return hn::BitCast(kU32, hn::Max(hn::BitCast(tag, a), hn::BitCast(tag, b)));
  }

  /// The maxima of neighbouring words of `a`, then of `b`.
  static HWY_INLINE U32s halve(U32s a, U32s b) { return max(hn::ConcatEven(kU32, b, a), hn::ConcatOdd(kU32, b, a)); }

  /// The float32 bits of the largest magnitude in each word.
  static HWY_INLINE U32s to_floats(U32s words) {
    return kPairs ? hn::And(max(words, hn::ShiftLeft<16>(words)), hn::Set(kU32, 0xFFFF0000U)) : words;
  }

  /// The maximum of each 4 neighbouring words of 4 vectors. All but its last shuffle stay within 128 bits.
  static HWY_INLINE U32s quarter(U32s a, U32s b, U32s c, U32s d) {
    const auto zip = [](U32s left, U32s right) NYBBLE_LAMBDA {
      return max(hn::InterleaveLower(kU32, left, right), hn::InterleaveUpper(kU32, left, right));
    };
    return transpose_blocks(zip(zip(a, c), zip(b, d)));
  }

  /// The vectors that hold `kLanes` runs of 16.
  static constexpr Index kGroup = 16 * kLanes / kPerVector;

  /// The float32 bits of the amaxes of those runs, where `vector(i)` gives each one's magnitudes.
  template <class Vector>
  static HWY_INLINE U32s runs_of_16(const Vector& vector) {
    const auto four = [&](Index i)
                          NYBBLE_LAMBDA { return quarter(vector(i), vector(i + 1), vector(i + 2), vector(i + 3)); };
    if constexpr (kPairs) {
      return to_floats(halve(four(0), four(4)));
    } else {
      return quarter(four(0), four(4), four(8), four(12));
    }
  }
};

HWY_INLINE u32 canonical_bits(float amax) {
  return numerics::is_nan(amax) ? numerics::kNanBits : numerics::to_bits(amax);
}

inline void raise_atomically(float* amax, float value) {
  const std::atomic_ref<u32> bits(*pointer_cast<u32>(amax));
  const u32 canonical = canonical_bits(value);
  u32 seen = bits.load(std::memory_order_relaxed);
  while (seen < canonical && !bits.compare_exchange_weak(seen, canonical, std::memory_order_relaxed)) {
  }
}

/// The amax of `rows` whole rows, from `first_row` on. With `kPrefetch` it fetches the next tile meanwhile.
template <bool kPrefetch = false, class T>
float rows_amax(const Tile<T>& tile, Index first_row, Index rows) {
  using M = Magnitudes<T>;
  const Index cols = tile.region.cols;
  const Index whole = cols - cols % M::kPerVector;
  const U32s all = M::mask();
  const U32s last = M::mask(cols - whole);
  U32s even = hn::Zero(kU32);
  U32s odd = even;
  for (Index row = first_row; row < first_row + rows; ++row) {
    const T* x = tile.row(row);
    const std::byte* ahead = tile.next.at(row, 0);
    Index col = 0;
    for (; col + kChunk <= cols; col += kChunk, ahead += tile.next.chunk_bytes) {
      if constexpr (kPrefetch) {
        Prefetch::fetch<T>(ahead);
      }
      for (Index i = 0; i < kChunk; i += 2 * M::kPerVector) {
        even = M::max(even, M::load(x + col + i, all));
        odd = M::max(odd, M::load(x + col + i + M::kPerVector, all));
      }
    }
    for (; col < cols; col += M::kPerVector) {
      even = M::max(even, M::load(x + col, col < whole ? all : last));
    }
  }
  return numerics::from_bits(hn::ReduceMax(kU32, M::to_floats(M::max(even, odd))));
}

/// The amax of each column, over `rows` rows from `first_row` on.
template <bool kPrefetch = false, class T>
void columns_amax(const Tile<T>& tile, Index first_row, Index rows, float* HWY_RESTRICT out) {
  using M = Magnitudes<T>;
  const auto store = [](U32s words, float* to) HWY_ATTR {
    if constexpr (M::kPairs) {
      const auto values = hn::BitCast(hn::ScalableTag<BFloat16>(), words);
      hn::StoreU(hn::PromoteLowerTo(kF32, values), kF32, to);
      hn::StoreU(hn::PromoteUpperTo(kF32, values), kF32, to + kLanes);
    } else {
      hn::StoreU(hn::BitCast(kF32, words), kF32, to);
    }
  };
  constexpr Index kVectors = kChunk / M::kPerVector;
  const auto [stride, ahead_stride] = std::pair(tile.stride, tile.next.row_bytes);
  const U32s all = M::mask();
  for (Index col = 0; col < tile.width; col += kChunk) {
    U32s largest[kVectors];
    std::fill_n(largest, kVectors, hn::Zero(kU32));
    const T* x = tile.row(first_row) + col;
    const std::byte* ahead = tile.next.at(first_row, col);
#pragma GCC unroll 2
    for (Index row = 0; row < rows; ++row, x += stride, ahead += ahead_stride) {
      if constexpr (kPrefetch) {
        Prefetch::fetch<T>(ahead);
      }
      for (Index i = 0; i < kVectors; ++i) {
        largest[i] = M::max(largest[i], M::load(x + i * M::kPerVector, all));
      }
    }
    for (Index i = 0; i < kVectors; ++i) {
      store(largest[i], out + col + i * M::kPerVector);
    }
  }
  std::fill(out + tile.region.cols, out + tile.width, 0.0F);
}

/// The amax of each run of 16, row by row.
template <class T>
void runs_amax(const Tile<T> tile, u32* HWY_RESTRICT out) {
  using M = Magnitudes<T>;
  constexpr Index kSpan = M::kGroup * M::kPerVector;
  const bool end_to_end = tile.stride == tile.region.cols && tile.width == tile.region.cols;
  const Index rows = end_to_end ? 1 : tile.region.rows;
  const Index cols = end_to_end ? tile.region.rows * tile.width : tile.region.cols;
  const Index width = end_to_end ? cols : tile.width;
  const Index whole = cols - cols % kSpan;
  const U32s all = M::mask();
  for (Index row = 0; row < rows; ++row) {
    const T* x = tile.row(row);
    u32* to = out + row * (width / 16);
    for (Index col = 0; col < whole; col += kSpan, to += kLanes) {
      const auto vector = [&](Index i) NYBBLE_LAMBDA { return M::load(x + col + i * M::kPerVector, all); };
      hn::StoreU(M::runs_of_16(vector), kU32, to);
    }
  }
  // What is left of a row would waste lanes, so there a group takes one chunk from each of four rows.
  constexpr Index kVectors = M::kGroup / 4;
  for (Index col = whole; col < width; col += kChunk) {
    U32s kept[kVectors];
    for (Index i = 0; i < kVectors; ++i) {
      kept[i] = M::mask(cols - col - i * M::kPerVector);
    }
    for (Index top = 0; top < rows; top += 4) {
      const auto row = [&](Index i) { return std::min(top + i, rows - 1); };
      const auto vector = [&](Index i) NYBBLE_LAMBDA {
        return M::load(tile.row(row(i / kVectors)) + col + i % kVectors * M::kPerVector, kept[i % kVectors]);
      };
      HWY_ALIGN u32 amaxes[kLanes];
      hn::Store(M::runs_of_16(vector), kU32, amaxes);
      for (Index i = 0; i < 4; ++i) {
        std::copy_n(amaxes + i * kLanes / 4, kLanes / 4, out + row(i) * (width / 16) + col / 16);
      }
    }
  }
}

/// Reduces each run of `1 << shift` of `count` amaxes to one, in place.
inline void reduce_runs(u32* amaxes, Index count, int shift) {
  using M = Magnitudes<float>;
  const auto at = [amaxes](Index i, Index vector)
                      NYBBLE_LAMBDA { return hn::LoadU(kU32, amaxes + i + vector * kLanes); };
  for (; shift >= 2; shift -= 2, count /= 4) {
    for (Index i = 0; i < count; i += 4 * kLanes) {
      hn::StoreU(M::quarter(at(i, 0), at(i, 1), at(i, 2), at(i, 3)), kU32, amaxes + i / 4);
    }
  }
  for (Index i = 0; shift == 1 && i < count; i += 2 * kLanes) {
    hn::StoreU(M::halve(at(i, 0), at(i, 1)), kU32, amaxes + i / 2);
  }
}

/// The amax of every block of `1 << row_shift` by `1 << col_shift` elements, row by row. Neither spans the matrix.
template <class T>
void blocks_amax(const Tile<T>& tile, int row_shift, int col_shift, float* HWY_RESTRICT out) {
  const Index rows = tile.region.rows;
  if (row_shift == 0) {
    runs_amax(tile, pointer_cast<u32>(out));
    reduce_runs(pointer_cast<u32>(out), rows * tile.width / 16, col_shift - 4);
    return;
  }
  const Index height = Index{1} << row_shift;
  for (Index row = 0; row < rows; row += height) {
    columns_amax(tile, row, std::min(height, rows - row), out + (row >> row_shift) * tile.width);
  }
  reduce_runs(pointer_cast<u32>(out), ceil_div(rows, height) * tile.width, col_shift);
}

template <class T>
void measure(const Tile<T>& tile, const WideAmax& request, const TileWorkspace& workspace) {
  const Region& region = tile.region;
  if (!request.per_line) {
    raise_atomically(request.out, rows_amax<true>(tile, 0, region.rows));
  } else if (request.axis == Axis::kRow) {
    for (Index row = 0; row < region.rows; ++row) {
      raise_atomically(request.out + region.row + row, rows_amax<true>(tile, row, 1));
    }
  } else {
    columns_amax<true>(tile, 0, region.rows, workspace.amax);
    float* HWY_RESTRICT out = request.out + region.col;
    if (region.rows >= request.line_length) {  // so no other tile has these columns
      for (Index col = 0; col < region.cols; ++col) {
        out[col] = numerics::from_bits(std::max(numerics::to_bits(out[col]), canonical_bits(workspace.amax[col])));
      }
    } else {
      for (Index col = 0; col < region.cols; ++col) {
        raise_atomically(out + col, workspace.amax[col]);
      }
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
