// The tile that every step of the quantizer reads: float32 or bfloat16, row-major, and readable past
// the end of each row up to a whole number of blocks. What lies there is zero only if the job asks for that.
#if defined(NYBBLE_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_TILE_INL_H
#undef NYBBLE_TILE_INL_H
#else
#define NYBBLE_TILE_INL_H
#endif

#include "cpu/quantize/job.h"
#include "cpu/simd/even_odd-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// The share of the next tile that one step fetches. Short steps have none, since it would hold up their own loads.
struct Prefetch {
  const std::byte* data;
  Index row_bytes;
  Index chunk_bytes;  ///< to move on by for each `kChunk` columns of this tile

  [[nodiscard]] const std::byte* at(Index row, Index col) const {
    return data + row * row_bytes + col / kChunk * chunk_bytes;
  }

  /// Enough for `kChunk` elements.
  template <class T>
  static HWY_INLINE void fetch(const std::byte* from) {
    for (Index line = 0; line < kChunk * Index{sizeof(T)}; line += 64) {
      __builtin_prefetch(from + line);
    }
  }
};

template <class T>
struct Tile {
  const T* data;
  Index stride;
  Region region;
  Index width;
  Prefetch next;

  [[nodiscard]] const T* row(Index index) const { return data + index * stride; }

  /// The same tile, with half of its share of the next one.
  [[nodiscard]] Tile with_half(bool second) const {
    const Prefetch half{next.data, next.row_bytes, next.chunk_bytes / 2};
    return {data, stride, region, width, {half.at(0, second ? width : 0), half.row_bytes, half.chunk_bytes}};
  }
};

template <class T>
Tile<T> load_tile(const TileJob& job, const TileWorkspace& workspace) {
  const Matrix& x = job.x;
  const Prefetch next{job.lookahead.data, job.lookahead.row_bytes, kChunk * job.lookahead.element_bytes};
  Tile<T> tile{pointer_cast<const T>(x.data), x.row_stride, job.region, job.width, next};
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

/// The blocks of a tile, padding included, in the row-major order of every per-block buffer.
struct Grid {
  Index rows;
  Index cols;

  [[nodiscard]] Index count() const { return rows * cols; }
};

template <class T>
Grid grid_of(const Tile<T>& tile, const QuantizedMatrix& q) {
  return {((tile.region.rows - 1) >> q.row_shift) + 1, ((tile.width - 1) >> q.col_shift) + 1};
}

/// Stores `rule(block)` for whole vectors of blocks. The buffers have room for that.
template <class Rule>
HWY_INLINE void apply_rule(Index count, float* HWY_RESTRICT multipliers, u32* HWY_RESTRICT stored, Rule rule) {
  const Index padded = round_up(count, kLanes);
  NYBBLE_INDEPENDENT_ITERATIONS
  for (Index i = 0; i < padded; ++i) {
    const numerics::BlockScale scale = rule(i);
    multipliers[i] = scale.multiplier;
    stored[i] = scale.stored;
  }
}

HWY_INLINE float element(const float* x, Index index) { return x[index]; }
HWY_INLINE float element(const BFloat16* x, Index index) {
  return numerics::from_bfloat16(pointer_cast<const u16>(x)[index]);
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
