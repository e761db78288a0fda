// The vector form of `numerics::hadamard`, over a tile.
#if defined(NYBBLE_HADAMARD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_HADAMARD_INL_H
#undef NYBBLE_HADAMARD_INL_H
#else
#define NYBBLE_HADAMARD_INL_H
#endif

#include "cpu/quantize/amax-inl.h"
#include "cpu/simd/butterflies-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

template <int kSpan = 1>
HWY_INLINE F32s sum_run_lanes(F32s v) {
  if constexpr (kSpan < kRunLanes) {
    return sum_run_lanes<2 * kSpan>(hn::Add(v, partners<kSpan>(v)));
  }
  return v;
}

/// Transforms 16 rows from `top` on, with a column in each lane.
template <class T>
HWY_INLINE void hadamard_down(const Tile<T>& tile, Index top, BFloat16* HWY_RESTRICT out) {
  const auto [stride, width] = std::pair(tile.stride, tile.width);
  for (Index col = 0; col < width; col += kPair) {
    const T* x = tile.row(top) + col;
    const auto transform = [&](F32s EvenOdd::* parity, F32s* run) NYBBLE_LAMBDA {
#pragma GCC unroll 16
      for (int i = 0; i < kRun; ++i) {
        run[i] = hn::Mul(load_even_odd(x + i * stride).*parity, hn::Set(kF32, numerics::hadamard_weight(i)));
      }
      run[0] = hn::Add(run[0], hn::Zero(kF32));
      butterflies<kRun>(run);
    };
    F32s even[kRun];
    F32s odd[kRun];
    transform(&EvenOdd::even, even);
    transform(&EvenOdd::odd, odd);
#pragma GCC unroll 16
    for (int i = 0; i < kRun; ++i) {
      store_rounded({even[i], odd[i]}, out + i * width + col);
    }
  }
}

/// Transforms the runs of one row.
template <class T>
HWY_INLINE void hadamard_along(const Tile<T>& tile, Index row, BFloat16* HWY_RESTRICT out) {
  const Runs weights = Runs::weights<1>();
  const auto is_first = hn::Eq(hn::And(hn::Iota(kU32, 0), hn::Set(kU32, kRunLanes - 1)), hn::Zero(kU32));
  const F32s first_to_plus_zero = hn::IfThenZeroElse(hn::RebindMask(kF32, is_first), hn::SignBit(kF32));
  const T* x = tile.row(row);
  for (Index col = 0, width = tile.width; col < width; col += Runs::kLength) {
    Runs runs = Runs::load(x + col);
    runs.multiply(weights);
    runs.even[0] += first_to_plus_zero;
    runs.mix();
    for (int v = 0; v < kRunVectors; ++v) {
      store_rounded({runs.even[v], runs.odd[v]}, out + col + v * kPair);
    }
  }
}

/// The tile after the transform along `axis`, which keeps all 16 results of a ragged run.
template <class T>
HWY_NOINLINE Tile<BFloat16> transform_tile(const Tile<T>& tile, Axis axis, const TileWorkspace& workspace) {
  auto* out = static_cast<BFloat16*>(workspace.transformed);
  Region region = tile.region;
  Index& length = axis == Axis::kRow ? region.cols : region.rows;
  length = round_up(length, kRun);
  for (Index row = 0; row < region.rows; row += axis == Axis::kRow ? 1 : kRun) {
    axis == Axis::kRow ? hadamard_along(tile, row, out + row * tile.width)
                       : hadamard_down(tile, row, out + row * tile.width);
  }
  return {out, tile.width, region, tile.width, tile.next};
}

/// For `kTileAlignment` columns and at most 16 rows: the bits of the largest sum of a run's magnitudes.
template <Axis kAxis, class T>
HWY_INLINE U32s largest_run_sums(const Tile<T>& piece) {
  U32s largest = hn::Zero(kU32);
  const auto raise = [&](F32s sums)
                         NYBBLE_LAMBDA { largest = Magnitudes<float>::max(largest, hn::BitCast(kU32, hn::Abs(sums))); };
  for (Index col = 0; col < kTileAlignment; col += kChunk) {
    EvenOdd left{hn::Zero(kF32), hn::Zero(kF32)};
    EvenOdd right = left;
    for (Index row = 0; row < piece.region.rows; ++row) {
      Prefetch::fetch<T>(piece.next.at(row, col));
      const EvenOdd a = load_magnitudes(piece.row(row) + col);
      const EvenOdd b = load_magnitudes(piece.row(row) + col + kPair);
      if constexpr (kAxis == Axis::kColumn) {
        left = {left.even + a.even, left.odd + a.odd};
        right = {right.even + b.even, right.odd + b.odd};
      } else if constexpr (kRunVectors == 2) {
        raise(sum_run_lanes((a.even + a.odd) + (b.even + b.odd)));
      } else {  // one vector holds the runs of both
        const F32s first = a.even + a.odd;
        const F32s second = b.even + b.odd;
        raise(sum_run_lanes<2>(hn::InterleaveEven(kF32, first, second) + hn::InterleaveOdd(kF32, first, second)));
      }
    }
    for (const F32s sums : {left.even, left.odd, right.even, right.odd}) {
      raise(sums);
    }
  }
  return largest;
}

/// `measure` after the transform. No result is above a quarter of the sum of its run's magnitudes, so most pieces of a
/// tensor cannot raise its amax, and need no transform. Float32's errors vanish in the rounding to bfloat16.
template <class T>
void measure_transformed(const Tile<T>& tile, const WideAmax& request, const TileWorkspace& workspace) {
  if (request.per_line) {
    measure(transform_tile(tile, request.axis, workspace), request, workspace);
    return;
  }
  const std::atomic_ref<float> amax(*request.out);
  for (Index row = 0; row < tile.region.rows; row += kRun) {
    for (Index col = 0; col < tile.region.cols; col += kTileAlignment) {
      const Region region{0, 0, std::min<Index>(kRun, tile.region.rows - row),
                          std::min(kTileAlignment, tile.region.cols - col)};
      const Tile<T> piece{tile.row(row) + col,
                          tile.stride,
                          region,
                          kTileAlignment,
                          {tile.next.at(row, col), tile.next.row_bytes, tile.next.chunk_bytes}};
      const U32s sums =
          request.axis == Axis::kRow ? largest_run_sums<Axis::kRow>(piece) : largest_run_sums<Axis::kColumn>(piece);
      const float limit = numerics::smaller(numerics::kFloat32Max, 4 * amax.load(std::memory_order_relaxed));
      if (!hn::AllTrue(kF32, hn::Le(hn::BitCast(kF32, sums), hn::Set(kF32, limit)))) {
        measure(transform_tile(piece, request.axis, workspace), request, workspace);
      }
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
