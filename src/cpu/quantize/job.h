// What the quantizer's driver hands to its tile kernels.
#pragma once

#include <span>

#include "core/matrix.h"
#include "nybble/fit.h"

namespace nybble::cpu {

/// Tiles are a multiple of this wide, once padded, and start on a multiple of it.
inline constexpr Index kTileAlignment = 64;

/// An amax over more than a tile, which takes a pass of its own. Tiles raise `out` atomically.
struct WideAmax {
  float* out = nullptr;  ///< null if none is needed
  Axis axis = Axis::kRow;
  bool per_line = false;  ///< or else one for the tensor
  bool hadamard = false;
  Index line_length = INT64_MAX;  ///< of a column, if it is known
};

struct QuantizeTarget {
  QuantizedMatrix q;
  WideAmax amax;
  float largest_multiplier = numerics::kFloat32Max;
  std::uint64_t seed = 0;
  Index first_row = 0;         ///< of this matrix in its stack, to key the random bits
  bool bypass_cache = false;   ///< for codes too large to stay there
  bool is_calibrated = false;  ///< `amax` was given, so it says nothing of NaNs
  const float* delayed_multiplier = nullptr;
  float* delayed_amax = nullptr;
  const FitOptions* fit = nullptr;  ///< null to take scales as the rule gives them
};

/// The source rows of the next tile. Fetching them while this one is encoded keeps the memory bus busy.
struct Lookahead {
  const std::byte* data = nullptr;
  Index row_bytes = 0;
  Index element_bytes = 0;
};

inline Lookahead lookahead_at(const Matrix& x, Region next) {
  const Index size = x.col_stride == 1 ? size_of(x.dtype) : 0;
  return {x.at(next.row, next.col), x.row_stride * size, size};
}

/// `x` from the first element of `region` on.
inline Matrix corner_of(const Matrix& x, Region region) {
  return {x.at(region.row, region.col), x.dtype, x.rows - region.row, x.cols - region.col, x.row_stride, x.col_stride};
}

struct TileJob {
  Matrix x;  ///< starts at the tile's first element, and may go on past its last
  Region region;
  Index width = 0;   ///< `region.cols`, padded to whole blocks
  Index height = 0;  ///< `region.rows`, padded to whole runs if columns are transformed
  Region next;       ///< the tile that this thread will probably take next, for prefetching
  Lookahead lookahead;
  std::byte* workspace = nullptr;
  bool needs_zero_padding = false;
};

/// The buffers that a tile needs, carved from one slab.
struct TileWorkspace {
  static constexpr Index kRandomRows = 4;
  static constexpr Index kRandomAlignment = 512;

  TileWorkspace(std::byte* slab, Index height, Index width) {
    const Index elements = height * width;
    const Index blocks = std::max(elements / 16 + width, height) + 64;
    const auto take = [&](Index count) {
      bytes += round_up(count * 4, 64);
      return slab == nullptr ? nullptr : static_cast<void*>(slab + bytes - round_up(count * 4, 64));
    };
    amax = static_cast<float*>(take(blocks + 64));
    multipliers = static_cast<float*>(take(blocks));
    stored = static_cast<std::uint32_t*>(take(blocks));
    globals = static_cast<float*>(take(blocks));
    thresholds = take(blocks);
    codes = static_cast<std::uint8_t*>(take(elements / 4 + 16));
    random = static_cast<std::uint8_t*>(take(std::min(height, kRandomRows) * round_up(width, kRandomAlignment) / 4));
    staged = take(elements);
    transformed = take(elements / 2);
    candidates = static_cast<float*>(take(6 * blocks));
  }

  float* amax;
  float* multipliers;
  std::uint32_t* stored;
  float* globals;
  void* thresholds;
  std::uint8_t* codes;
  std::uint8_t* random;
  void* staged;
  void* transformed;
  float* candidates;
  Index bytes = 0;
};

using MeasureTile = void(const TileJob& job, std::span<const WideAmax> requests);
using QuantizeTile = void(const TileJob& job, std::span<const QuantizeTarget> targets);

MeasureTile* measure_tile_kernel();
QuantizeTile* quantize_tile_kernel();

}  // namespace nybble::cpu
