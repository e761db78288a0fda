// The micro-kernel, written once for all three families, and the loop that runs it over a block.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/multiply.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/families-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kVectorBytes = HWY_MAX_BYTES;
/// A tile in memory is, for each panel, `kTileRows` vectors.
constexpr Index kFloatsPerPanel = kTileRows * kLanes;

HWY_ALIGN constexpr float kZeros[kTilePanels * kFloatsPerPanel] = {};

struct TileOperands {
  const std::byte* a;  // the panel, advanced to the lane of the tile's first row
  const std::byte* w;
  Index words;
  bool a_is_folded;
};

template <class T>
HWY_INLINE const T* at(const std::byte* panel, Index offset) {
  return pointer_cast<const T>(panel + offset);
}

/// out = before + the products of words `first` to `last`, times the scales at `scales` if `kScaled`.
template <class F, Index kPanels, bool kScaled>
HWY_INLINE void add_period(const TileOperands& tile, Index panel_bytes, Index first, Index last, Index scales,
                           Index correction, const float* before, float* out) {
  typename F::Sum sums[kPanels][kTileRows];
#pragma GCC unroll 6
  for (Index p = 0; p < kPanels; ++p) {
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) {
      if constexpr (hwy::IsSame<F, Int8Family>()) {
        sums[p][r] = hn::Load(kI32, at<std::int32_t>(tile.w, p * panel_bytes + correction));
      } else {
        sums[p][r] = hn::Zero(kF32);
      }
    }
  }
  for (Index offset = first * kVectorBytes; offset < last * kVectorBytes; offset += kVectorBytes) {
    __builtin_prefetch(tile.a + panel_bytes + offset, 0, 2);
    U32s w[kPanels];
#pragma GCC unroll 6
    for (Index p = 0; p < kPanels; ++p) {
      w[p] = hn::Load(kU32, at<u32>(tile.w, p * panel_bytes + offset));
    }
#pragma GCC unroll 8
    for (Index r = 0; r < kTileRows; ++r) {
      const U32s a = hn::Set(kU32, at<u32>(tile.a, offset)[r]);
#pragma GCC unroll 6
      for (Index p = 0; p < kPanels; ++p) {
        sums[p][r] = F::add_products(a, w[p], sums[p][r]);
      }
    }
  }
#pragma GCC unroll 8
  for (Index r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 6
    for (Index p = 0; p < kPanels; ++p) {
      const Index place = p * kFloatsPerPanel + r * kLanes;
      F32s total = hn::Load(kF32, before + place);
      if constexpr (kScaled) {
        const F32s scale = hn::Mul(hn::Set(kF32, at<float>(tile.a, scales)[r]),
                                   hn::Load(kF32, at<float>(tile.w, p * panel_bytes + scales)));
        total = hn::MulAdd(F::to_float(sums[p][r]), scale, total);
      } else {
        total = hn::Add(F::to_float(sums[p][r]), total);
      }
      hn::Store(total, kF32, out + place);
    }
  }
}

template <Index kPanels>
HWY_INLINE bool is_folded(const TileOperands& tile, const PanelLayout& layout) {
  bool folded = tile.a_is_folded;
  for (Index p = 0; p < kPanels; ++p) {
    folded = folded && *at<bool>(tile.w, p * layout.bytes + layout.folded);
  }
  return folded;
}

/// out = before + the tile's product. A panel depth is always summed from zero. Folded panels differ in scale so
/// little that this sum is exact however it is taken, so folding changes the speed and never a bit.
template <class F, Index kPanels>
HWY_NOINLINE void multiply_tile(const TileOperands tile, const PanelLayout& layout, const float* before, float* out) {
  const Index panel_bytes = layout.bytes;
  for (Index i = 0; i < kPanels * kFloatsPerPanel; i += 16) {
    __builtin_prefetch(before + i);
  }
  if constexpr (hwy::IsSame<F, Int8Family>()) {
    if (is_folded<kPanels>(tile, layout)) {
      add_period<F, kPanels, true>(tile, panel_bytes, 0, tile.words, layout.scales, layout.total_correction, before,
                                   out);
      return;
    }
  } else if (hwy::IsSame<F, Float32Family>() || layout.period == 0) {
    add_period<F, kPanels, false>(tile, panel_bytes, 0, tile.words, 0, 0, before, out);
    return;
  }
  HWY_ALIGN float partial[kPanels * kFloatsPerPanel];
  std::memset(partial, 0, sizeof(partial));
  const Index step = layout.period / elements_per_word(layout.family);
  Index scales = layout.scales;
  const Index to_correction = layout.corrections - scales;
  for (Index word = 0; word < tile.words; word += step, scales += kVectorBytes) {
    add_period<F, kPanels, true>(tile, panel_bytes, word, word + step, scales, scales + to_correction, partial,
                                 partial);
  }
  for (Index i = 0; i < kPanels * kFloatsPerPanel; i += kLanes) {
    hn::Store(hn::Add(hn::Load(kF32, partial + i), hn::Load(kF32, before + i)), kF32, out + i);
  }
}

template <class F, Index kPanels = F::kPanels>
HWY_INLINE void multiply_panels(Index panels, const TileOperands& tile, const PanelLayout& layout, const float* before,
                                float* out) {
  if (panels == kPanels) {
    multiply_tile<F, kPanels>(tile, layout, before, out);
  } else if constexpr (kPanels > 1) {
    multiply_panels<F, kPanels - 1>(panels, tile, layout, before, out);
  }
}

void prefetch_output(const Matrix& out, Region region) {
  for (Index r = 0; r < region.rows; ++r) {
    const std::byte* row = out.at(region.row + r, region.col);
    for (Index byte = 0; byte < region.cols * size_of(out.dtype) + 63; byte += 64) {
      __builtin_prefetch(row + byte, 1, 2);
    }
  }
}

HWY_NOINLINE void finish_tile(const float* tile, Region region, const Epilogue& epilogue) {
  with_element_type(epilogue.out.dtype, [&]<class T>(T*) HWY_ATTR {
    T* first = pointer_cast<T>(epilogue.out.at(region.row, region.col));
    const Index stride = epilogue.out.row_stride;
    const float* row_factors = epilogue.row_factors + region.row;
    for (Index col = 0; col < region.cols; col += kLanes, tile += kFloatsPerPanel) {
      const F32s col_factors = hn::LoadU(kF32, epilogue.col_factors + region.col + col);
      const F32s bias = hn::LoadU(kF32, epilogue.bias + region.col + col);
      for (Index r = 0; r < region.rows; ++r) {
        const F32s factor = hn::Mul(hn::Set(kF32, row_factors[r]), col_factors);
        store_floats(hn::MulAdd(hn::Load(kF32, tile + r * kLanes), factor, bias), first + r * stride + col,
                     region.cols - col);
      }
    }
  });
}

template <class F>
void multiply_block_as(const BlockJob& job, const PanelLayout& layout) {
  const Index panels = ceil_div(job.region.cols, kLanes);
  HWY_ALIGN float finished[F::kPanels * kFloatsPerPanel];
  float* sums = job.sums;
  for (Index row = 0; row < job.region.rows; row += kTileRows) {
    const std::byte* a = job.a + row / kLanes * layout.bytes;
    const bool a_is_folded = hwy::IsSame<F, Int8Family>() && *at<bool>(a, layout.folded);
    for (Index panel = 0; panel < panels;) {
      // A tile of one panel would be bound by its loads, so a run never ends in one.
      const Index left = panels - panel;
      const Index count = left == F::kPanels + 1 && F::kPanels > 2 ? F::kPanels - 1 : std::min(left, F::kPanels);
      const TileOperands tile{a + row % kLanes * 4, job.w + panel * layout.bytes, layout.words(job.depth), a_is_folded};
      const float* before = job.is_first ? kZeros : sums;
      if (job.epilogue == nullptr) {
        multiply_panels<F>(count, tile, layout, before, sums);
      } else {
        const Region region{job.region.row + row, job.region.col + panel * kLanes,
                            std::min(kTileRows, job.region.rows - row),
                            std::min(count * kLanes, job.region.cols - panel * kLanes)};
        prefetch_output(job.epilogue->out, region);
        multiply_panels<F>(count, tile, layout, before, finished);
        finish_tile(finished, region, *job.epilogue);
      }
      panel += count;
      sums += count * kFloatsPerPanel;
    }
  }
}

void multiply_block(const BlockJob& job, const PanelLayout& layout) {
  if (layout.family == Family::kFloat32) {
    multiply_block_as<Float32Family>(job, layout);
  } else if (layout.family == Family::kBFloat16) {
    if constexpr (kHasDotProducts) {
      multiply_block_as<BFloat16Family>(job, layout);
    }
  } else if constexpr (kHasInt8) {
    multiply_block_as<Int8Family>(job, layout);
  }
}

KernelTraits traits() { return {kLanes, kTilePanels, kHasDotProducts, kHasInt8}; }

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

KernelTraits kernel_traits() { return NYBBLE_KERNEL(traits)(); }
MultiplyBlock* multiply_kernel() { return NYBBLE_KERNEL(multiply_block); }

}  // namespace nybble::cpu
#endif
