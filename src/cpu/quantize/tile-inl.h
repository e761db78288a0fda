// The tile that every step of the quantizer reads: float32 or bfloat16, row-major, and readable past
// the end of each row up to a whole number of blocks. What lies there is zero only if the job asks for that.
#if defined(NYBBLE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_TILE_INL_H
#undef NYBBLE_TILE_INL_H
#else
#define NYBBLE_TILE_INL_H
#endif

#include "cpu/quantize/job.h"
#include "cpu/simd/read-inl.h"
#include "nybble/numerics/hadamard.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

template <class T>
struct Tile {
  const T* data;
  Index stride;
  Region region;
  Index width;
  Lookahead next;

  [[nodiscard]] const T* row(Index index) const { return data + index * stride; }
};

template <class T>
Tile<T> load_tile(const TileJob& job, const TileWorkspace& workspace) {
  const Matrix& x = job.x;
  Tile<T> tile{pointer_cast<const T>(x.data), x.row_stride, job.region, job.width, job.lookahead};
  // Reading on past the end of a row is safe while that stays within the rows below.
  const Index below = (x.rows - job.region.rows) * x.row_stride;
  const Index padding = job.width - job.region.cols;
  const bool padded = (padding == 0 || (padding <= below && !job.needs_zero_padding)) && job.height == job.region.rows;
  if (x.col_stride != 1 || size_of(x.dtype) != sizeof(T) || !padded) {
    auto* staged = static_cast<T*>(workspace.staged);
    read_region(x, {0, 0, job.region.rows, job.region.cols}, staged, job.width);
    std::memset(static_cast<void*>(staged + job.region.rows * job.width), 0,
                (job.height - job.region.rows) * job.width * sizeof(T));
    tile.data = staged;
    tile.stride = job.width;
  }
  return tile;
}

/// Calls `body` with the job's tile. Bfloat16 stays as it is, which halves the work of taking amaxes.
template <class Body>
HWY_INLINE void with_tile(const TileJob& job, const TileWorkspace& workspace, const Body& body) {
  if (job.x.dtype == DType::kBFloat16) {
    body(load_tile<BFloat16>(job, workspace));
  } else {
    body(load_tile<float>(job, workspace));
  }
}

HWY_INLINE float element(const float* x, Index index) { return x[index]; }
HWY_INLINE float element(const BFloat16* x, Index index) {
  return numerics::from_bfloat16(pointer_cast<const u16>(x)[index]);
}

/// Transforms 16 rows of `count` columns. The compiler vectorises across the columns.
template <class T>
HWY_INLINE void hadamard_down(const T* HWY_RESTRICT x, Index stride, Index count, u16* HWY_RESTRICT out) {
  NYBBLE_INDEPENDENT_ITERATIONS
  for (Index col = 0; col < count; ++col) {
    float values[numerics::kHadamardRun];
#pragma GCC unroll 16
    for (Index i = 0; i < numerics::kHadamardRun; ++i) {
      values[i] = element(x, i * stride + col);
    }
    numerics::hadamard(values);
#pragma GCC unroll 16
    for (Index i = 0; i < numerics::kHadamardRun; ++i) {
      out[i * count + col] = numerics::to_bfloat16(values[i]);
    }
  }
}

/// Transforms the runs of one row: `numerics::hadamard`, with each butterfly's partner in another lane or vector.
template <class T>
HWY_INLINE void hadamard_along(const T* x, Index count, BFloat16* out) {
  constexpr Index kVectors = numerics::kHadamardRun / kLanes;
  static constexpr auto kWeights = [] {
    std::array<float, numerics::kHadamardRun> weights{};
    for (int i = 0; i < numerics::kHadamardRun; ++i) {
      weights[i] = numerics::hadamard_weight(i);
    }
    return weights;
  }();
  const U32s lane = hn::Iota(kU32, 0);
  const F32s first_to_plus_zero = hn::IfThenZeroElse(hn::FirstN(kF32, 1), hn::SignBit(kF32));
  for (Index start = 0; start < count; start += numerics::kHadamardRun) {
    F32s run[kVectors];
    for (Index v = 0; v < kVectors; ++v) {
      run[v] = hn::Mul(load_floats(x + start + v * kLanes), hn::LoadU(kF32, kWeights.data() + v * kLanes));
      run[v] = v == 0 ? hn::Add(run[v], first_to_plus_zero) : run[v];
#pragma GCC unroll 4
      for (int stage = 0; stage < kLaneBits; ++stage) {
        const auto partner = hn::IndicesFromVec(kF32, hn::Xor(lane, hn::Set(kU32, 1U << stage)));
        const F32s sign = hn::BitCast(kF32, hn::ShiftLeft<31>(hn::ShiftRightSame(lane, stage)));
        run[v] = hn::Add(hn::TableLookupLanes(run[v], partner), hn::Xor(run[v], sign));
      }
    }
    for (Index span = 1; span < kVectors; span *= 2) {
      for (Index pair = 0; pair < kVectors / 2; ++pair) {
        const Index low = pair + (pair & -span);
        const F32s difference = hn::Sub(run[low], run[low + span]);
        run[low] = hn::Add(run[low], run[low + span]);
        run[low + span] = difference;
      }
    }
    for (Index v = 0; v < kVectors; ++v) {
      store_floats(run[v], out + start + v * kLanes, kLanes);
    }
  }
}

/// The tile after the Hadamard transform along `axis`, which keeps all 16 results of a ragged run.
template <class T>
HWY_NOINLINE Tile<BFloat16> transform_tile(const Tile<T>& tile, Axis axis, const TileWorkspace& workspace) {
  constexpr Index kRun = numerics::kHadamardRun;
  auto* out = static_cast<u16*>(workspace.transformed);
  Region region = tile.region;
  if (axis == Axis::kRow) {
    region.cols = round_up(region.cols, kRun);
    for (Index row = 0; row < region.rows; ++row) {
      hadamard_along(tile.row(row), tile.width, pointer_cast<BFloat16>(out) + row * tile.width);
    }
  } else {
    region.rows = round_up(region.rows, kRun);
    for (Index row = 0; row < region.rows; row += kRun) {
      hadamard_down(tile.row(row), tile.stride, tile.width, out + row * tile.width);
    }
  }
  return {pointer_cast<const BFloat16>(out), tile.width, region, tile.width, tile.next};
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
