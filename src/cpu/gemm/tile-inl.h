// The micro-kernel, written once for all three families and for both forms of its broadcast operand.
#if defined(NYBBLE_GEMM_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_GEMM_TILE_INL_H
#undef NYBBLE_GEMM_TILE_INL_H
#else
#define NYBBLE_GEMM_TILE_INL_H
#endif

#include "cpu/gemm/families-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Where a tile finds the words and scales that it broadcasts, in bytes, and how its sums lie: a vector for each row,
/// and `kPanelFloats` later the next panel's.
struct PackedRows {
  static constexpr Index kRowStep = 4;
  static constexpr Index kWordStep = kVectorBytes;
  static constexpr Index kRowScaleStep = 4;
  static constexpr Index kPeriodStep = kVectorBytes;
  static constexpr Index kPanelFloats = kTileRows * kLanes;
};

struct StagedRows {
  static constexpr Index kRowStep = 4 * kWordsPerPanel;
  static constexpr Index kWordStep = 4;
  static constexpr Index kRowScaleStep = 4 * kMostPeriods;
  static constexpr Index kPeriodStep = 4;
  static constexpr Index kPanelFloats = kLanes * kLanes;
};

HWY_ALIGN inline constexpr float kZeroSums[kTilePanels * StagedRows::kPanelFloats] = {};

struct TileOperands {
  const std::byte* a;  // advanced to the tile's first row, as are its scales
  const std::byte* a_scales;
  const std::byte* w;
  Index words;
  PanelScales a_kind;
  Ahead* ahead;  // fetches a line for each word
};

enum class Scale : u8 { kNone, kByProduct, kFromOrigin };

template <class T>
HWY_INLINE const T* at(const std::byte* panel, Index offset) {
  return pointer_cast<const T>(panel + offset);
}

/// The integer or float sums of `kRows` rows by `kPanels` panels, in registers.
template <class F, class Rows, Index kRows, Index kPanels>
class Sums {
 public:
  HWY_INLINE Sums(const std::byte* a, const std::byte* w, Index panel_bytes, [[maybe_unused]] const std::byte* starts)
      : a_(a), w_(w), panel_bytes_(panel_bytes) {
    for_each([&](Index r, Index p) HWY_ATTR {
      if constexpr (hwy::IsSame<F, Int8Family>()) {
        sums_[r][p] = hn::Load(kI32, at<std::int32_t>(starts, p * panel_bytes));
      } else {
        sums_[r][p] = hn::Zero(kF32);
      }
    });
  }

  template <class Body>
  static HWY_INLINE void for_each(const Body& body) {
#pragma GCC unroll 16
    for (Index r = 0; r < kRows; ++r) {
#pragma GCC unroll 6
      for (Index p = 0; p < kPanels; ++p) {
        body(r, p);
      }
    }
  }

  HWY_INLINE void start_from_origins(const std::byte* w_scales) {
    for_each([&](Index r, Index p)
                 HWY_ATTR { sums_[r][p] = hn::Add(sums_[r][p], hn::BitCast(kI32, F::origin(scales(p, w_scales)))); });
  }

  HWY_INLINE void add_word(Index word) {
    if constexpr (hwy::IsSame<Rows, PackedRows>()) {
      __builtin_prefetch(a_ + panel_bytes_ + word * kVectorBytes, 0, 2);
    }
    for_each([&](Index r, Index p) HWY_ATTR {
      const U32s w = hn::Load(kU32, at<u32>(w_, p * panel_bytes_ + word * kVectorBytes));
      const u32& a = *at<u32>(a_, word * Rows::kWordStep + r * Rows::kRowStep);
      if constexpr (kPanels == 1 && hwy::IsSame<F, BFloat16Family>()) {
        sums_[r][p] = F::add_broadcast_products(a, w, sums_[r][p]);
      } else {
        sums_[r][p] = F::add_products(hn::Set(kU32, a), w, sums_[r][p]);
      }
    });
  }

  /// `total` plus one sum, times its row's and its panel's scales.
  template <Scale kScale>
  [[nodiscard]] HWY_INLINE F32s added_to(F32s total, Index r, Index p, const std::byte* a_scales,
                                         const std::byte* w_scales) const {
    if constexpr (kScale == Scale::kNone) {
      return hn::Add(F::to_float(sums_[r][p]), total);
    } else {
      const F32s a = hn::Set(kF32, *at<float>(a_scales, r * Rows::kRowScaleStep));
      const F32s w = scales(p, w_scales);
      if constexpr (kScale == Scale::kFromOrigin) {
        return hn::MulAdd(F::above(F::origin(w), sums_[r][p]), a, total);
      } else {
        return hn::MulAdd(F::to_float(sums_[r][p]), hn::Mul(a, w), total);
      }
    }
  }

 private:
  [[nodiscard]] HWY_INLINE F32s scales(Index p, const std::byte* first) const {
    return hn::Load(kF32, at<float>(first, p * panel_bytes_));
  }

  const std::byte* a_;
  const std::byte* w_;
  Index panel_bytes_;
  typename F::Sum sums_[kRows][kPanels];
};

/// For a tile whose sums are scaled once or never, and so can fill the registers.
template <class F, class Rows, Index kRows, Index kPanels, Scale kScale>
HWY_INLINE void add_whole(const TileOperands& tile, const PanelLayout& layout, const float* before, float* out) {
  Sums<F, Rows, kRows, kPanels> sums(tile.a, tile.w, layout.bytes, tile.w + layout.total_start);
  Ahead ahead = *tile.ahead;
  // So few rows are bound by memory. One copy of the inner loop serves all cases, as GCC spills between two.
  constexpr Index kWordsPerStep = Ahead::kLinesPerStep / (kRows < kTileRows ? 2 : 1);
  const bool fetches = !ahead.is_done();
  const Index words = tile.words;
  for (Index word = 0; word < words;) {
    if (fetches) {
      ahead.step();
    }
    const Index end = fetches ? std::min(word + kWordsPerStep, words) : words;
    do {
      sums.add_word(word);
    } while (++word < end);
  }
  *tile.ahead = ahead;
  const std::byte* scales = tile.w + layout.scales;
  sums.for_each([&](Index r, Index p) HWY_ATTR {
    const Index place = p * Rows::kPanelFloats + r * kLanes;
    const F32s total = hn::Load(kF32, before + place);
    hn::Store(sums.template added_to<kScale>(total, r, p, tile.a_scales, scales), kF32, out + place);
  });
}

/// For a tile that is scaled once a period, of `kWords` words unless that is 0. It goes so few rows at a time that most
/// totals stay in registers too. Rows are worth more than panels, as a broadcast is cheaper than a whole vector's load.
template <class F, class Rows, Index kAllRows, Index kPanels, Scale kScale, Index kWords>
HWY_NOINLINE void add_periods(const TileOperands& tile, const PanelLayout& layout, const float* before, float* out) {
  constexpr Index kRows = kPanels <= 2 ? kAllRows : std::min(kAllRows, kTileRows / 2);
  using Some = Sums<F, Rows, kRows, kPanels>;
  constexpr Index kUnrolled = kLanes < 16 ? 1 : std::max<Index>(kWords, 4);  // 16 registers would spill
  const Index words = kWords != 0 ? kWords : layout.period_words;
  const Index periods = ceil_div(tile.words, words);
  Ahead ahead = *tile.ahead;
  for (Index first = 0; first < kAllRows; first += kRows) {
    F32s totals[kRows][kPanels];
    Some::for_each([&](Index r, Index p) HWY_ATTR { totals[r][p] = hn::Zero(kF32); });
    const std::byte* a = tile.a + first * Rows::kRowStep;
    const std::byte* a_scales = tile.a_scales + first * Rows::kRowScaleStep;
    const std::byte* w = tile.w;
    const std::byte* w_scales = tile.w + layout.scales;
    const Index to_starts = layout.starts - layout.scales;
    const Index panel_bytes = layout.bytes;
    for (Index period = 0; period < periods; ++period) {
      if (!ahead.is_done()) {
        ahead.step();
      }
      Some sums(a, w, panel_bytes, w_scales + to_starts);
      if constexpr (kScale == Scale::kFromOrigin) {
        sums.start_from_origins(w_scales);
      }
      Index word = 0;
      do {  // a period is at least 16 elements, which are a multiple of 4 words
#pragma GCC unroll 8
        for (Index i = 0; i < kUnrolled; ++i) {
          sums.add_word(word++);
        }
      } while (word < words);
      Some::for_each([&](Index r, Index p) HWY_ATTR {
        totals[r][p] = sums.template added_to<kScale>(totals[r][p], r, p, a_scales, w_scales);
      });
      a += words * Rows::kWordStep;
      w += words * kVectorBytes;
      a_scales += Rows::kPeriodStep;
      w_scales += kVectorBytes;
    }
    Some::for_each([&](Index r, Index p) HWY_ATTR {
      const Index place = p * Rows::kPanelFloats + (first + r) * kLanes;
      hn::Store(hn::Add(totals[r][p], hn::Load(kF32, before + place)), kF32, out + place);
    });
  }
  *tile.ahead = ahead;
}

/// Blocks of 16 and 32 integers are too short for a loop.
template <class Rows, Index kRows, Index kPanels, Scale kScale>
HWY_INLINE void add_integer_periods(const TileOperands& tile, const PanelLayout& layout, const float* before,
                                    float* out) {
  if (layout.period_words == 4) {
    add_periods<Int8Family, Rows, kRows, kPanels, kScale, 4>(tile, layout, before, out);
  } else if (layout.period_words == 8 && kScale == Scale::kFromOrigin) {
    add_periods<Int8Family, Rows, kRows, kPanels, Scale::kFromOrigin, 8>(tile, layout, before, out);
  } else {
    add_periods<Int8Family, Rows, kRows, kPanels, Scale::kByProduct, 0>(tile, layout, before, out);
  }
}

/// out = before + the tile's product. A panel depth is always summed from zero. Folded panels differ in scale so
/// little that this sum is exact however it is taken, so folding changes the speed and never a bit.
template <class F, class Rows, Index kRows, Index kPanels>
HWY_NOINLINE void multiply_tile(const TileOperands& tile, const PanelLayout& layout, const float* before, float* out) {
  if (hwy::IsSame<Rows, PackedRows>() && before != kZeroSums) {
    for (Index i = 0; i < kPanels * Rows::kPanelFloats; i += 16) {
      __builtin_prefetch(before + i);
    }
  }
  if constexpr (hwy::IsSame<F, Int8Family>()) {
    PanelScales scales = PanelScales::kFolded;
    for (Index p = 0; p < kPanels; ++p) {
      scales = std::min(scales, *at<PanelScales>(tile.w, p * layout.bytes + layout.kind));
    }
    if (hwy::IsSame<Rows, PackedRows>() && std::min(scales, tile.a_kind) == PanelScales::kFolded) {
      add_whole<F, Rows, kRows, kPanels, Scale::kByProduct>(tile, layout, before, out);
    } else if (scales != PanelScales::kAny) {
      add_integer_periods<Rows, kRows, kPanels, Scale::kFromOrigin>(tile, layout, before, out);
    } else {
      add_integer_periods<Rows, kRows, kPanels, Scale::kByProduct>(tile, layout, before, out);
    }
  } else if (hwy::IsSame<F, Float32Family>() || layout.period == 0) {
    add_whole<F, Rows, kRows, kPanels, Scale::kNone>(tile, layout, before, out);
  } else if constexpr (hwy::IsSame<F, BFloat16Family>()) {
    add_periods<F, Rows, kRows, kPanels, Scale::kByProduct, 0>(tile, layout, before, out);
  }
}

/// Runs the tile that has `panels` panels, of at least `kFewest`.
template <class F, class Rows, Index kRows, Index kFewest = 1, Index kPanels = F::kPanels>
HWY_INLINE void multiply_panels(Index panels, const TileOperands& tile, const PanelLayout& layout, const float* before,
                                float* out) {
  if (panels == kPanels) {
    multiply_tile<F, Rows, kRows, kPanels>(tile, layout, before, out);
  } else if constexpr (kPanels > kFewest) {
    multiply_panels<F, Rows, kRows, kFewest, kPanels - 1>(panels, tile, layout, before, out);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
