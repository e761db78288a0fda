// The loops that run the micro-kernel over a block of panels, and over staged lines.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/multiply.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Runs down one tile's width, so that its panels of `w` stay in L1. Returns the sums that follow.
template <class F>
float* multiply_column(const BlockJob& job, const PanelLayout& layout, AheadQueue& ahead, FinishTile* finish,
                       Index panel, Index count, float* sums) {
  HWY_ALIGN float finished[F::kPanels * PackedRows::kPanelFloats];
  const Index words = layout.filled_words(job.depth);
  for (Index row = 0; row < job.rows; row += kTileRows, sums += count * PackedRows::kPanelFloats) {
    const std::byte* a_panel = job.a + row / kLanes * layout.bytes;
    const std::byte* a = a_panel + row % kLanes * 4;
    const PanelScales kind = hwy::IsSame<F, Int8Family>() ? *at<PanelScales>(a_panel, layout.kind) : PanelScales::kAny;
    const TileOperands tile{a, a + layout.scales, job.w + panel * layout.bytes, words, kind, &ahead.front()};
    const Region region{row, panel * kLanes, std::min(kTileRows, job.rows - row),
                        std::min(count * kLanes, job.cols - panel * kLanes)};
    const float* before = job.is_first ? kZeroSums : sums;
    float* after = job.epilogue != nullptr ? finished : sums;
    if (region.rows > kTileRows / 2) {
      multiply_panels<F, PackedRows, kTileRows>(count, tile, layout, before, after);
    } else {
      multiply_panels<F, PackedRows, kTileRows / 2>(count, tile, layout, before, after);
    }
    if (job.epilogue != nullptr) {
      finish(finished, PackedRows::kPanelFloats, region, *job.epilogue);
    }
  }
  return sums;
}

template <class F>
void multiply_block_as(const BlockJob& job, const PanelLayout& layout, AheadQueue& ahead, FinishTile* finish) {
  const Index panels = ceil_div(job.cols, kLanes);
  float* sums = job.sums;
  for (Index panel = 0, count = 0; panel < panels; panel += count) {
    count = panels_in_tile(panels - panel, F::kPanels);
    sums = multiply_column<F>(job, layout, ahead, finish, panel, count, sums);
  }
}

void multiply_block(const BlockJob& job, const PanelLayout& layout, AheadQueue& ahead, FinishTile* finish) {
  if (layout.family == Family::kFloat32) {
    multiply_block_as<Float32Family>(job, layout, ahead, finish);
  } else if (layout.family == Family::kBFloat16) {
    if constexpr (kHasDotProducts) {
      multiply_block_as<BFloat16Family>(job, layout, ahead, finish);
    }
  } else if constexpr (kHasInt8) {
    multiply_block_as<Int8Family>(job, layout, ahead, finish);
  }
}

template <class F>
void multiply_staged_as(const StagedJob& job, const PanelLayout& layout, AheadQueue& ahead) {
  const Index words = layout.words(job.depth);
  for (Index panel = 0, count = 0; panel < job.panel_count; panel += count) {
    count = panels_in_tile(job.panel_count - panel, F::kPanels);
    // A single panel takes all the lines at once, to have enough sums in flight.
    for (Index row = 0; row < kLanes; row += count == 1 ? kLanes : kTileRows) {
      const TileOperands tile{job.staged + row * StagedRows::kRowStep,
                              job.staged + staged_scales(kLanes) + row * StagedRows::kRowScaleStep,
                              job.panels + panel * layout.bytes,
                              words,
                              PanelScales::kAny,
                              &ahead.front()};
      float* sums = job.sums + panel * StagedRows::kPanelFloats + row * kLanes;
      const float* before = job.is_first ? kZeroSums : sums;
      if (count == 1) {
        multiply_tile<F, StagedRows, kLanes, 1>(tile, layout, before, sums);
      } else {
        multiply_panels<F, StagedRows, kTileRows, 2>(count, tile, layout, before, sums);
      }
    }
  }
}

void multiply_staged(const StagedJob& job, const PanelLayout& layout, AheadQueue& ahead) {
  if (layout.family == Family::kFloat32) {
    multiply_staged_as<Float32Family>(job, layout, ahead);
  } else if (layout.family == Family::kBFloat16) {
    if constexpr (kHasDotProducts) {
      multiply_staged_as<BFloat16Family>(job, layout, ahead);
    }
  } else if constexpr (kHasInt8) {
    multiply_staged_as<Int8Family>(job, layout, ahead);
  }
}

KernelTraits traits() { return {kLanes, kTileRows, kTilePanels, kHasDotProducts, kHasInt8, kHasDotProducts}; }

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

KernelTraits kernel_traits() { return NYBBLE_KERNEL(traits)(); }
MultiplyBlock* multiply_block_kernel() { return NYBBLE_KERNEL(multiply_block); }
MultiplyStaged* multiply_staged_kernel() { return NYBBLE_KERNEL(multiply_staged); }

}  // namespace nybble::cpu
#endif
