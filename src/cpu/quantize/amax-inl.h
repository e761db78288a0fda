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

  /// With `kRagged`, only the first `count` elements count.
  template <bool kRagged = false>
  static HWY_INLINE U32s load(const T* x, [[maybe_unused]] Index count = 0) {
    const hn::ScalableTag<hwy::MakeUnsigned<T>> tag;
    auto bits = hn::LoadU(tag, pointer_cast<const hwy::MakeUnsigned<T>>(x));
    if constexpr (kRagged) {
      bits = hn::IfThenElseZero(hn::FirstN(tag, std::clamp<Index>(count, 0, kPerVector)), bits);
    }
    return hn::And(hn::BitCast(kU32, bits), hn::Set(kU32, kPairs ? 0x7FFF7FFFU : 0x7FFFFFFFU));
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

  /// One word for every 4 of the `kChunk` elements at `x`.
  template <bool kRagged>
  static HWY_INLINE U32s quads(const T* x, Index count) {
    const auto pair = [&](Index at) HWY_ATTR {
      return halve(load<kRagged>(x + at, count - at), load<kRagged>(x + at + kPerVector, count - at - kPerVector));
    };
    return kPairs ? pair(0) : halve(pair(0), pair(2 * kPerVector));
  }
};

inline void raise_atomically(float* amax, float value) {
  const std::atomic_ref<u32> bits(*pointer_cast<u32>(amax));

  const u32 canonical = numerics::is_nan(value) ? numerics::kNanBits : numerics::to_bits(value);
  u32 seen = bits.load(std::memory_order_relaxed);
  while (seen < canonical && !bits.compare_exchange_weak(seen, canonical, std::memory_order_relaxed)) {
  }
}

/// The amax of `rows` whole rows, from `first_row` on. With `kPrefetch` it fetches the next tile meanwhile.
template <bool kPrefetch = false, class T>
float rows_amax(const Tile<T>& tile, Index first_row, Index rows) {
  using M = Magnitudes<T>;
  U32s even = hn::Zero(kU32);
  U32s odd = even;
  for (Index row = first_row; row < first_row + rows; ++row) {
    const T* x = tile.row(row);
    Index col = 0;
    for (; col + 2 * M::kPerVector <= tile.region.cols; col += 2 * M::kPerVector) {
      for (Index line = 0; kPrefetch && line < 2 * HWY_MAX_BYTES; line += 64) {
        __builtin_prefetch(tile.next.data + row * tile.next.row_bytes + col * tile.next.element_bytes + line);
      }
      even = M::max(even, M::load(x + col));
      odd = M::max(odd, M::load(x + col + M::kPerVector));
    }
    for (; col < tile.region.cols; col += M::kPerVector) {
      even = M::max(even, M::template load<true>(x + col, tile.region.cols - col));
    }
  }
  return numerics::from_bits(hn::ReduceMax(kU32, M::to_floats(M::max(even, odd))));
}

/// The amax of each column, over `rows` rows from `first_row` on.
template <class T>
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
  for (Index col = 0; col < tile.width; col += 2 * M::kPerVector) {
    U32s left = hn::Zero(kU32);
    U32s right = left;
    const T* x = tile.row(first_row) + col;
    for (Index row = 0; row < rows; ++row, x += tile.stride) {
      left = M::max(left, M::load(x));
      right = M::max(right, M::load(x + M::kPerVector));
    }
    store(left, out + col);
    store(right, out + col + M::kPerVector);
  }
  std::fill(out + tile.region.cols, out + tile.width, 0.0F);
}

/// Reduces each run of `1 << shift` of `count` words to a float32 amax, in place. `shift` is at least 2.
template <class T>
void reduce_runs(float* values, Index count, int shift) {
  using M = Magnitudes<T>;
  u32* words = pointer_cast<u32>(values);
  const auto halve = [words](Index at) HWY_ATTR {
    return M::halve(hn::LoadU(kU32, words + at), hn::LoadU(kU32, words + at + kLanes));
  };
  for (; shift > 3; --shift) {
    count /= 2;
    for (Index i = 0; i < count; i += kLanes) {
      hn::StoreU(halve(2 * i), kU32, words + i);
    }
  }
  const auto quarter = [&](Index at) HWY_ATTR { return M::halve(halve(at), halve(at + 2 * kLanes)); };
  for (Index i = 0; i < count >> shift; i += kLanes) {
    const U32s reduced = shift == 2 ? quarter(4 * i) : M::halve(quarter(8 * i), quarter(8 * i + 4 * kLanes));
    hn::StoreU(M::to_floats(reduced), kU32, words + i);
  }
}

/// The amax of every block of `1 << row_shift` by `1 << col_shift` elements, row by row. Neither spans the matrix.
template <class T>
void blocks_amax(const Tile<T>& tile, int row_shift, int col_shift, float* HWY_RESTRICT out) {
  const Index rows = tile.region.rows;
  if (row_shift == 0) {
    u32* words = pointer_cast<u32>(out);
    const Index cols = tile.region.cols;
    const Index width = tile.width;
    for (Index row = 0; row < rows; ++row) {
      const T* x = tile.row(row);
      Index col = 0;
      for (; col + kChunk <= cols; col += kChunk, words += kLanes) {
        hn::StoreU(Magnitudes<T>::template quads<false>(x + col, 0), kU32, words);
      }
      for (; col < width; col += kChunk, words += kLanes) {
        hn::StoreU(Magnitudes<T>::template quads<true>(x + col, cols - col), kU32, words);
      }
    }
    reduce_runs<T>(out, rows * tile.width / 4, col_shift - 2);
    return;
  }
  const Index height = Index{1} << row_shift;
  for (Index row = 0; row < rows; row += height) {
    columns_amax(tile, row, std::min(height, rows - row), out + (row >> row_shift) * tile.width);
  }
  if (col_shift != 0) {
    reduce_runs<float>(out, ceil_div(rows, height) * tile.width, col_shift);
  }
}

template <class T>
void measure(const Tile<T>& tile, const WideAmax& request, const TileWorkspace& workspace) {
  const Region& region = tile.region;
  if (!request.per_line) {
    raise_atomically(request.out, rows_amax<true>(tile, 0, region.rows));
  } else if (request.axis == Axis::kRow) {
    for (Index row = 0; row < region.rows; ++row) {
      raise_atomically(request.out + region.row + row, rows_amax(tile, row, 1));
    }
  } else {
    columns_amax(tile, 0, region.rows, workspace.amax);
    for (Index col = 0; col < region.cols; ++col) {
      raise_atomically(request.out + region.col + col, workspace.amax[col]);
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
