// The two passes of the quantizer over one tile, compiled for each target.
#include "cpu/quantize/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/quantize/tile_kernels.cpp"
#include <hwy/foreach_target.h>

#include "cpu/quantize/encode-inl.h"
#include "cpu/quantize/fit-inl.h"
#include "cpu/quantize/hadamard-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// For scales that did not come from the tile, and so cannot be NaN for it.
template <class T>
void mark_non_finite(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid, const TileWorkspace& workspace) {
  const u32 nan = numerics::spec(q.scheme.format).nan_code();
  recode_tile(tile, q, grid, workspace.multipliers,
              [nan](float x, float, u32 code) HWY_ATTR { return numerics::is_finite(x) ? code : nan; });
}

template <class T>
void quantize_delayed(const Tile<T>& tile, const QuantizeTarget& target, const TileWorkspace& workspace) {
  constexpr Grid kOneBlock{1, 1};
  workspace.multipliers[0] = *target.delayed_multiplier;
  workspace.stored[0] = numerics::to_bits(1 / *target.delayed_multiplier);
  store_scales(workspace.stored, kOneBlock, tile.region, target.q);
  encode_tile(tile, target, kOneBlock, workspace);

  const float amax = rows_amax(tile, 0, tile.region.rows);
  if (target.delayed_amax != nullptr) {
    raise_atomically(target.delayed_amax, amax);
  }
  if (!numerics::is_finite(amax)) {
    mark_non_finite(tile, target.q, kOneBlock, workspace);
  }
}

template <class T>
void quantize_into(const Tile<T>& tile, const QuantizeTarget& target, const TileWorkspace& workspace) {
  if (target.delayed_multiplier != nullptr) {
    quantize_delayed(tile, target, workspace);
    return;
  }
  const QuantizedMatrix& q = target.q;
  const Grid grid = grid_of(tile, q);
  compute_scales(tile, target, grid, workspace);
  if (target.fit != nullptr) {
    fit_scales(tile, target, grid, workspace);
  }
  store_scales(workspace.stored, grid, tile.region, q);
  if (q.scheme.format == Format::kE4M3B15 && q.scheme.rounding == Rounding::kNearest) {
    recode_tile(tile, q, grid, workspace.multipliers, [](float x, float multiplier, u32) HWY_ATTR {
      return numerics::saturate_e4m3b15(__builtin_copysignf(x * multiplier, x));
    });
  } else {
    encode_tile(tile, target, grid, workspace);
  }
  if (target.is_calibrated && q.globals == nullptr && !numerics::is_finite(rows_amax(tile, 0, tile.region.rows))) {
    mark_non_finite(tile, q, grid, workspace);
  }
}

void measure_tile(const TileJob& job, std::span<const WideAmax> requests) {
  const TileWorkspace workspace(job.workspace, job.height, job.width);
  with_tile(job, workspace, [&](const auto& tile) HWY_ATTR {
    for (const WideAmax& request : requests) {
      const auto own = requests.size() == 1 ? tile : tile.with_half(&request != requests.data());
      request.hadamard ? measure_transformed(own, request, workspace) : measure(own, request, workspace);
    }
  });
}

void quantize_tile(const TileJob& job, std::span<const QuantizeTarget> targets) {
  const TileWorkspace workspace(job.workspace, job.height, job.width);
  for (const QuantizeTarget& target : targets) {
    if (target.bypass_cache) {
      prefetch_unstreamed(target.q, job.next);
    }
  }
  with_tile(job, workspace, [&](const auto& tile) HWY_ATTR {
    for (const QuantizeTarget& target : targets) {
      const auto own = targets.size() == 1 ? tile : tile.with_half(&target != targets.data());
      if (target.q.scheme.hadamard) {
        quantize_into(transform_tile(own, target.q.axis, workspace), target, workspace);
      } else {
        quantize_into(own, target, workspace);
      }
    }
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

MeasureTile* measure_tile_kernel() { return NYBBLE_KERNEL(measure_tile); }
QuantizeTile* quantize_tile_kernel() { return NYBBLE_KERNEL(quantize_tile); }

}  // namespace nybble::cpu
#endif
