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
  PanelScales a_scales;
};

enum class Scale : u8 { kNone, kByProduct, kByExponentSum };

template <class T>
HWY_INLINE const T* at(const std::byte* panel, Index offset) {
  return pointer_cast<const T>(panel + offset);
}

/// The integer or float sums of `kRows` rows by `kPanels` panels, in registers.
template <class F, Index kRows, Index kPanels>
class Sums {
 public:
  /// `a` is advanced to the lane of the first row.
  HWY_INLINE Sums(const std::byte* a, const std::byte* w, Index panel_bytes, [[maybe_unused]] Index correction)
      : a_(a), w_(w), panel_bytes_(panel_bytes) {
    for_each([&](Index r, Index p) HWY_ATTR {
      if constexpr (hwy::IsSame<F, Int8Family>()) {
        sums_[r][p] = hn::Load(kI32, at<std::int32_t>(w, p * panel_bytes + correction));
      } else {
        sums_[r][p] = hn::Zero(kF32);
      }
    });
  }

  template <class Body>
  static HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 8
    for (Index r = 0; r < kRows; ++r) {
#pragma GCC unroll 6
      for (Index p = 0; p < kPanels; ++p) {
        body(r, p);
      }
    }
  }

  HWY_INLINE void add_word(Index word) {
    const Index offset = word * kVectorBytes;
    __builtin_prefetch(a_ + panel_bytes_ + offset, 0, 2);
    for_each([&](Index r, Index p) HWY_ATTR {
      const U32s w = hn::Load(kU32, at<u32>(w_, p * panel_bytes_ + offset));
      sums_[r][p] = F::add_products(hn::Set(kU32, at<u32>(a_, offset)[r]), w, sums_[r][p]);
    });
  }

  /// `total` plus one sum, times the scales at offset `scales`.
  template <Scale kScale>
  [[nodiscard]] HWY_INLINE F32s added_to(F32s total, Index r, Index p, Index scales) const {
    const F32s sum = F::to_float(sums_[r][p]);
    if constexpr (kScale == Scale::kNone) {
      return hn::Add(sum, total);
    } else {
      const F32s a = hn::Set(kF32, at<float>(a_, scales)[r]);
      const F32s w = hn::Load(kF32, at<float>(w_, p * panel_bytes_ + scales));
      const U32s exponents = hn::Add(hn::BitCast(kU32, a), hn::Sub(hn::BitCast(kU32, w), hn::Set(kU32, 127U << 23)));
      return hn::MulAdd(sum, kScale == Scale::kByExponentSum ? hn::BitCast(kF32, exponents) : hn::Mul(a, w), total);
    }
  }

 private:
  const std::byte* a_;
  const std::byte* w_;
  Index panel_bytes_;
  typename F::Sum sums_[kRows][kPanels];
};

/// For a tile whose sums are scaled once or never, and so can fill the registers.
template <class F, Index kPanels, Scale kScale>
HWY_INLINE void add_whole(const TileOperands& tile, const PanelLayout& layout, const float* before, float* out) {
  Sums<F, kTileRows, kPanels> sums(tile.a, tile.w, layout.bytes, layout.total_correction);
  for (Index word = 0; word < tile.words; ++word) {
    sums.add_word(word);
  }
  const Index scales = layout.scales;
  sums.for_each([&](Index r, Index p) HWY_ATTR {
    const Index place = p * kFloatsPerPanel + r * kLanes;
    hn::Store(sums.template added_to<kScale>(hn::Load(kF32, before + place), r, p, scales), kF32, out + place);
  });
}

/// For a tile that is scaled once a period. It goes half the rows at a time, to keep their totals in registers too.
template <class F, Index kPanels, Scale kScale>
HWY_INLINE void add_periods(const TileOperands& tile, const PanelLayout& layout, const float* before, float* out) {
  constexpr Index kRows = kTileRows / 2;
  using Half = Sums<F, kRows, kPanels>;
  const Index to_correction = layout.corrections - layout.scales;
  for (Index first = 0; first < kTileRows; first += kRows) {
    F32s totals[kRows][kPanels];
    Half::for_each([&](Index r, Index p) HWY_ATTR { totals[r][p] = hn::Zero(kF32); });
    for (Index word = 0, scales = layout.scales; word < tile.words; scales += kVectorBytes) {
      Half sums(tile.a + first * 4, tile.w, layout.bytes, scales + to_correction);
      const Index end = word + layout.period_words;
      do {  // a period is at least 16 elements, which are a multiple of 4 words
#pragma GCC unroll 4
        for (Index i = 0; i < 4; ++i) {
          sums.add_word(word++);
        }
      } while (word < end);
      Half::for_each([&](Index r, Index p)
                         HWY_ATTR { totals[r][p] = sums.template added_to<kScale>(totals[r][p], r, p, scales); });
    }
    Half::for_each([&](Index r, Index p) HWY_ATTR {
      const Index place = p * kFloatsPerPanel + (first + r) * kLanes;
      hn::Store(hn::Add(totals[r][p], hn::Load(kF32, before + place)), kF32, out + place);
    });
  }
}

/// out = before + the tile's product. A panel depth is always summed from zero. Folded panels differ in scale so
/// little that this sum is exact however it is taken, so folding changes the speed and never a bit.
template <class F, Index kPanels>
HWY_NOINLINE void multiply_tile(const TileOperands tile, const PanelLayout& layout, const float* before, float* out) {
  for (Index i = 0; i < kPanels * kFloatsPerPanel; i += 16) {
    __builtin_prefetch(before + i);
  }
  if constexpr (hwy::IsSame<F, Int8Family>()) {
    PanelScales scales = tile.a_scales;
    for (Index p = 0; p < kPanels; ++p) {
      scales = std::min(scales, *at<PanelScales>(tile.w, p * layout.bytes + layout.kind));
    }
    if (scales == PanelScales::kFolded) {
      add_whole<F, kPanels, Scale::kByProduct>(tile, layout, before, out);
    } else if (scales == PanelScales::kPowersOfTwo) {
      add_periods<F, kPanels, Scale::kByExponentSum>(tile, layout, before, out);
    } else {
      add_periods<F, kPanels, Scale::kByProduct>(tile, layout, before, out);
    }
  } else if (hwy::IsSame<F, Float32Family>() || layout.period == 0) {
    add_whole<F, kPanels, Scale::kNone>(tile, layout, before, out);
  } else {
    add_periods<F, kPanels, Scale::kByProduct>(tile, layout, before, out);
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

/// Runs down `rows` of one tile's width, so that its panels of `w` stay in L1. Returns the sums that follow.
template <class F>
float* multiply_column(const BlockJob& job, const PanelLayout& layout, Index top, Index bottom, Index panel,
                       Index count, float* sums) {
  HWY_ALIGN float finished[F::kPanels * kFloatsPerPanel];
  const Index words = layout.words(job.depth);
  for (Index row = top; row < bottom; row += kTileRows, sums += count * kFloatsPerPanel) {
    const std::byte* a = job.a + row / kLanes * layout.bytes;
    const PanelScales a_scales = hwy::IsSame<F, Int8Family>() ? *at<PanelScales>(a, layout.kind) : PanelScales::kAny;
    const TileOperands tile{a + row % kLanes * 4, job.w + panel * layout.bytes, words, a_scales};
    const float* before = job.is_first ? kZeros : sums;
    if (job.epilogue == nullptr) {
      multiply_panels<F>(count, tile, layout, before, sums);
    } else {
      const Region region{job.region.row + row, job.region.col + panel * kLanes, std::min(kTileRows, bottom - row),
                          std::min(count * kLanes, job.region.cols - panel * kLanes)};
      prefetch_output(job.epilogue->out, region);
      multiply_panels<F>(count, tile, layout, before, finished);
      finish_tile(finished, region, *job.epilogue);
    }
  }
  return sums;
}

template <class F>
void multiply_block_as(const BlockJob& job, const PanelLayout& layout) {
  constexpr Index kBandRows = 512;  // of `a`, which stay in L2 while the strip goes by
  const Index panels = ceil_div(job.region.cols, kLanes);
  float* sums = job.sums;
  for (Index top = 0; top < job.region.rows; top += kBandRows) {
    for (Index panel = 0; panel < panels;) {
      // A tile of one panel would be bound by its loads, so a strip never ends in one.
      const Index left = panels - panel;
      const Index count = left == F::kPanels + 1 && F::kPanels > 2 ? F::kPanels - 1 : std::min(left, F::kPanels);
      sums = multiply_column<F>(job, layout, top, std::min(top + kBandRows, job.region.rows), panel, count, sums);
      panel += count;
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
