// The tile that every step of the quantizer reads: float32 or bfloat16, row-major, padded with zeros.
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

/// The source rows of the next tile. Fetching them while this one is encoded keeps the memory bus busy.
struct Lookahead {
  const std::byte* data = nullptr;
  Index row_bytes = 0;
  Index element_bytes = 0;
};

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
  Tile<T> tile{pointer_cast<const T>(x.at(job.region.row, job.region.col)), x.row_stride, job.region, job.width, {}};
  if (x.col_stride == 1) {
    tile.next = {job.next, x.row_stride * size_of(x.dtype), size_of(x.dtype)};
  } else {
    tile.next.data = job.next;
  }
  if (x.col_stride != 1 || size_of(x.dtype) != sizeof(T) || job.width != job.region.cols ||
      job.height != job.region.rows) {
    auto* staged = static_cast<T*>(workspace.staged);
    read_region(x, job.region, staged, job.width);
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

/// Transforms `count` runs. A run's elements are `step` apart, and runs start `kRunStep` apart.
template <Index kRunStep, class T>
HWY_INLINE void hadamard_runs(const T* HWY_RESTRICT x, Index step, Index count, u16* HWY_RESTRICT out, Index out_step) {
#pragma GCC ivdep
  for (Index run = 0; run < count; ++run) {
    float values[numerics::kHadamardRun];
#pragma GCC unroll 16
    for (Index i = 0; i < numerics::kHadamardRun; ++i) {
      values[i] = element(x, run * kRunStep + i * step);
    }
    numerics::hadamard(values);
#pragma GCC unroll 16
    for (Index i = 0; i < numerics::kHadamardRun; ++i) {
      out[run * kRunStep + i * out_step] = numerics::to_bfloat16(values[i]);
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
      hadamard_runs<kRun>(tile.row(row), 1, tile.width / kRun, out + row * tile.width, 1);
    }
  } else {
    region.rows = round_up(region.rows, kRun);
    for (Index row = 0; row < region.rows; row += kRun) {
      hadamard_runs<1>(tile.row(row), tile.stride, tile.width, out + row * tile.width, tile.width);
    }
  }
  return {pointer_cast<const BFloat16>(out), tile.width, region, tile.width, tile.next};
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
