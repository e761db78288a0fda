// Decodes an operand into panels. Values pass through a buffer in L1, so no decoded copy of it is ever in memory.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/pack.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/stage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kStageBytes = 16384;

/// Starts fetching the region that will be staged next. Its rows are too short for the hardware to follow.
void prefetch(const GemmInput& x, const Region& region) {
  const Matrix plain = x.runs_across_lines() ? x.plain.transposed() : x.plain;
  if (!x.q && plain.col_stride != 1) {
    return;
  }
  const void* first =
      x.q ? static_cast<const void*>(x.q->codes_at(region.row, region.col)) : plain.at(region.row, region.col);
  const Index stride = x.q ? x.q->row_bytes : plain.row_stride * size_of(plain.dtype);
  const Index bytes = x.q ? (x.q->is_packed() ? region.cols / 2 : region.cols) : region.cols * size_of(plain.dtype);
  for (Index row = 0; row < region.rows && bytes > 0; ++row) {
    const std::byte* start = static_cast<const std::byte*>(first) + row * stride;
    for (Index byte = 0; byte < bytes; byte += 64) {
      __builtin_prefetch(start + byte, 0, 2);
    }
    __builtin_prefetch(start + bytes - 1, 0, 2);
    if (x.q) {
      __builtin_prefetch(
          x.q->scales + x.q->scale_index(region.row + row, region.col) * (x.q->scheme.scale_format ? 1 : 4), 0, 2);
    }
  }
}

/// For an operand whose memory runs along its lines: words are there already, and only have to be transposed.
template <class T>
void pack_along(const GemmInput& x, int part, const Region& region, const PanelLayout& layout, std::byte* panel) {
  HWY_ALIGN T staged[kStageBytes / sizeof(T)];
  const Index words = layout.words(region.cols);
  const Index width = round_up(words * 4 / static_cast<Index>(sizeof(T)), kChunk);
  for (Index line = 0; line < region.rows; line += kLanes, panel += layout.bytes) {
    const Index lines = std::min(kLanes, region.rows - line);
    const Index rest = region.rows - line - kLanes;
    const Index deeper = region.col + region.cols;
    prefetch(x, rest > 0 ? Region{region.row + line + kLanes, region.col, std::min(kLanes, rest), region.cols}
                         : Region{region.row, deeper, std::min(kLanes, region.rows),
                                  std::min(region.cols, x.depth - deeper)});
    stage(x, part, {region.row + line, region.col, lines, region.cols}, staged, width);
    zero_rows(staged, lines, kLanes, width);
    for (Index word = 0; word < words; word += kLanes) {
      U32s square[kLanes];
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        square[i] = hn::Load(kU32, pointer_cast<const u32>(staged + i * width) + word);
      }
      transpose_square(square);
#pragma GCC unroll 16
      for (Index i = 0; i < kLanes; ++i) {
        hn::Store(square[i], kU32, pointer_cast<u32>(panel + (word + i) * kVectorBytes));
      }
    }
  }
}

/// One word for each of `kLanes` columns, from as many rows as a word holds.
template <class T>
HWY_INLINE U32s interleave_rows(const T* first, Index width) {
  if constexpr (sizeof(T) == 4) {
    return hn::Load(kU32, pointer_cast<const u32>(first));
  } else {
    using Bits = hwy::MakeUnsigned<T>;
    const hn::Rebind<Bits, hn::ScalableTag<u32>> tag;
    const auto row = [&](Index i) HWY_ATTR {
      return hn::PromoteTo(kU32, hn::Load(tag, pointer_cast<const Bits>(first + i * width)));
    };
    if constexpr (sizeof(T) == 2) {
      return hn::Or(row(0), hn::ShiftLeft<16>(row(1)));
    } else {
      return hn::Or(hn::Or3(row(0), hn::ShiftLeft<8>(row(1)), hn::ShiftLeft<16>(row(2))), hn::ShiftLeft<24>(row(3)));
    }
  }
}

/// `pack_across` for an operand that needs no conversion, and so no staging. It reads each row from end to end.
template <class T>
void pack_across_directly(const Matrix x, const Region region, const PanelLayout& layout, std::byte* panels) {
  using Bits = hwy::MakeUnsigned<T>;
  constexpr Index kPerWord = 4 / sizeof(T);
  const hn::ScalableTag<Bits> tag;
  const Index panel_words = layout.bytes / 4;
  const Index words = layout.words(region.cols);
  // The two vectors of a step are the next lines of one row or, for bfloat16, the same lines of two rows.
  const Index to_second = kPerWord == 1 ? kLanes : x.col_stride;
  for (Index word = 0; word < words; ++word) {
    const Bits* row = pointer_cast<const Bits>(x.at(region.row, region.col + word * kPerWord));
    const Index rows_left = region.cols - word * kPerWord;
    u32* out = pointer_cast<u32>(panels) + word * kLanes;
    const auto put = [&](hn::Vec<decltype(tag)> first, hn::Vec<decltype(tag)> second, bool both) NYBBLE_LAMBDA {
      hn::Store(hn::BitCast(kU32, kPerWord == 1 ? first : hn::InterleaveWholeLower(tag, first, second)), kU32, out);
      if (both) {
        hn::Store(hn::BitCast(kU32, kPerWord == 1 ? second : hn::InterleaveWholeUpper(tag, first, second)), kU32,
                  out + panel_words);
      }
      out += 2 * panel_words;
    };
    Index line = 0;
    for (; rows_left >= kPerWord && line + kPair <= region.rows; line += kPair) {
      __builtin_prefetch(row + line + 2 * kPerWord * x.col_stride);
      __builtin_prefetch(row + line + 2 * kPerWord * x.col_stride + to_second);
      put(hn::LoadU(tag, row + line), hn::LoadU(tag, row + line + to_second), true);
    }
    for (; line < region.rows; line += kPair) {
      const Index left = region.rows - line;
      const Index second = rows_left < kPerWord ? 0 : std::max<Index>(left - (kPerWord == 1 ? kLanes : 0), 0);
      put(rows_left > 0 ? hn::LoadN(tag, row + line, left) : hn::Zero(tag),
          second > 0 ? hn::LoadN(tag, row + line + to_second, second) : hn::Zero(tag), left > kLanes);
    }
  }
}

/// For an operand whose memory runs across its lines: lanes are there already, and rows have to be interleaved.
template <class T>
void pack_across(const GemmInput& x, int part, const Region& region, const PanelLayout& layout, std::byte* panels) {
  constexpr Index kPerWord = 4 / sizeof(T);
  constexpr Index kBandWords = kStageBytes / (4 * kMaxPackLines);
  constexpr Index kBand = kBandWords * kPerWord;
  HWY_ALIGN T staged[kStageBytes / sizeof(T)];
  const Index width = round_up(region.rows, kChunk);
  const Index words = layout.words(region.cols);
  for (Index word = 0; word < words; word += kBandWords) {
    const Index first = word * kPerWord;
    const Index present = std::clamp<Index>(region.cols - first, 0, kBand);
    const Index band_words = std::min(kBandWords, words - word);
    prefetch(x, {region.col + first + kBand, region.row, std::min(kBand, x.depth - region.col - first - kBand),
                 region.rows});
    stage(x, part, {region.col + first, region.row, present, region.rows}, staged, width);
    zero_rows(staged, present, band_words * kPerWord, width);
    for (Index line = 0; line < region.rows; line += kLanes) {
      u32* out = pointer_cast<u32>(panels + line / kLanes * layout.bytes + word * kVectorBytes);
      for (Index i = 0; i < band_words; ++i) {
        hn::Store(interleave_rows(staged + i * kPerWord * width + line, width), kU32, out + i * kLanes);
      }
    }
  }
}

/// The scale of each line of one panel in each period.
void pack_scales(const GemmInput& x, const Region& region, Index period, float* HWY_RESTRICT out) {
  const Index periods = ceil_div(region.cols, period);
  if (!x.q || !x.on_partial_sums) {
    std::fill_n(out, periods * kLanes, 1.0F);
    return;
  }
  const QuantizedMatrix& q = *x.q;
  const ScaleReader scales(q);
  Index of_line[kLanes];
  for (Index lane = 0; lane < kLanes; ++lane) {
    const Index line = region.row + std::min(lane, region.rows - 1);
    of_line[lane] = x.transposed ? q.scale_index(0, line) : q.scale_index(line, 0);
  }
  for (Index i = 0; i < periods; ++i, out += kLanes) {
    const Index depth = region.col + i * period;
    const Index of_period = x.transposed ? q.scale_index(depth, 0) : q.scale_index(0, depth);
    for (Index lane = 0; lane < kLanes; ++lane) {
      out[lane] = scales[of_line[lane] + of_period];
    }
  }
}

/// Turns a panel of codes into integers. Where the scales of every line differ by a few doublings at most, those go
/// into the integers too, and the micro-kernel then scales once instead of once a block.
[[maybe_unused]] void finish_int8(const GemmInput& x, Use use, Index depth, const PanelLayout& layout,
                                  std::byte* panel) {
  const Format format = x.q->scheme.format;  // NOLINT(bugprone-unchecked-optional-access)
  const bool is_e2m1 = format == Format::kE2M1;
  const Index periods = ceil_div(depth, layout.period);
  auto* scales = pointer_cast<std::int32_t>(panel + layout.scales);
  // By now a scale that is zero or subnormal makes a block of zeros, which folds with any other.
  const auto is_zero = [](I32s scale) HWY_ATTR {
    return hn::Eq(hn::And(scale, hn::Set(kI32, numerics::kInfBits)), hn::Zero(kI32));
  };

  I32s lowest = hn::Set(kI32, hwy::LimitsMax<std::int32_t>());
  I32s highest = hn::Zero(kI32);
  for (Index i = 0; i < periods; ++i) {
    const I32s scale = hn::Load(kI32, scales + i * kLanes);
    lowest = hn::IfThenElse(is_zero(scale), lowest, hn::Min(lowest, scale));
    highest = hn::Max(highest, scale);
  }
  lowest = hn::Min(lowest, highest);
  const bool folded =
      x.power_of_two_scales && hn::AllTrue(kI32, hn::Lt(highest, hn::Set(kI32, numerics::kInfBits))) &&
      hn::AllTrue(kI32, hn::Le(hn::Sub(highest, lowest), hn::Set(kI32, is_e2m1 ? Int8Family::kMaxFold << 23 : 0)));
  *pointer_cast<PanelScales>(panel + layout.kind) =
      folded ? PanelScales::kFolded : (x.power_of_two_scales ? PanelScales::kPowersOfTwo : PanelScales::kAny);

  const U8s offset = hn::Set(kU8, Int8Family::offset(layout.broadcasts_e2m1));
  const Index words = layout.period_words;
  auto* starts = pointer_cast<std::int32_t>(panel + layout.starts);
  I32s total = hn::Zero(kI32);
  u32* values = pointer_cast<u32>(panel);
  for (Index i = 0; i < periods; ++i) {
    const I32s own = hn::Load(kI32, scales + i * kLanes);
    const I32s scale = folded ? lowest : own;
    const auto is_empty = hn::RebindMask(kU32, is_zero(own));
    const U32s doublings = hn::IfThenZeroElse(is_empty, hn::BitCast(kU32, hn::ShiftRight<23>(hn::Sub(own, scale))));
    const U32s own_offset = hn::Shl(hn::BitCast(kU32, hn::Set(kU8, is_e2m1 ? 12 : 0)), doublings);
    const U8s recentre = hn::Sub(use == Use::kBroadcast ? offset : hn::Zero(kU8), hn::BitCast(kU8, own_offset));
    I32s excess = hn::Zero(kI32);
    for (Index word = 0; word < words; ++word, values += kLanes) {
      const U8s codes = hn::BitCast(kU8, hn::IfThenZeroElse(is_empty, hn::Load(kU32, values)));
      const U32s doubled = hn::Shl(hn::BitCast(kU32, is_e2m1 ? Int8Family::e2m1_plus<12>(codes) : codes), doublings);
      const U32s integers = hn::BitCast(kU32, hn::Add(hn::BitCast(kU8, doubled), recentre));
      hn::Store(integers, kU32, values);
      excess = Int8Family::add_products(hn::BitCast(kU32, offset), integers, excess);
    }
    total = hn::Sub(total, excess);
    const F32s usable =
        hn::IfThenElse(hn::RebindMask(kF32, is_zero(scale)), hn::Set(kF32, 1), hn::BitCast(kF32, scale));
    const F32s step = hn::Mul(usable, hn::Set(kF32, Int8Family::unit(format)));
    hn::Store(hn::BitCast(kI32, step), kI32, scales + i * kLanes);
    hn::Store(hn::Neg(excess), kI32, starts + i * kLanes);
  }
  hn::Store(total, kI32, pointer_cast<std::int32_t>(panel + layout.total_start));
}

template <class T>
void pack_as(const GemmInput& x, Use use, int part, const Region& region, const PanelLayout& layout,
             std::byte* panels) {
  if (x.runs_across_lines() && is_as_packed<T>(x)) {
    if constexpr (sizeof(T) != 1) {
      pack_across_directly<T>(x.plain, region, layout, panels);
    }
  } else if (x.runs_across_lines()) {
    for (Index line = 0; line < region.rows; line += kMaxPackLines) {
      pack_across<T>(x, part, {region.row + line, region.col, std::min(kMaxPackLines, region.rows - line), region.cols},
                     layout, panels + line / kLanes * layout.bytes);
    }
  } else {
    pack_along<T>(x, part, region, layout, panels);
  }
  for (Index line = 0; layout.period != 0 && line < region.rows; line += kLanes, panels += layout.bytes) {
    pack_scales(x, {region.row + line, region.col, std::min(kLanes, region.rows - line), region.cols}, layout.period,
                pointer_cast<float>(panels + layout.scales));
    if constexpr (sizeof(T) == 1) {
      finish_int8(x, use, region.cols, layout, panels);
    }
  }
}

void pack(const GemmInput& x, Use use, int part, const Region& region, const PanelLayout& layout, std::byte* panels) {
  if (layout.family == Family::kFloat32) {
    pack_as<float>(x, use, part, region, layout, panels);
  } else if (layout.family == Family::kBFloat16) {
    if constexpr (kHasDotProducts) {
      pack_as<BFloat16>(x, use, part, region, layout, panels);
    }
  } else if constexpr (kHasInt8) {
    pack_as<u8>(x, use, part, region, layout, panels);
  }
}

void read_vector(const Matrix& x, float* out) { read_region(x, {0, 0, 1, x.cols}, out, round_up(x.cols, 64)); }

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

Pack* pack_kernel() { return NYBBLE_KERNEL(pack); }
ReadVector* read_vector_kernel() { return NYBBLE_KERNEL(read_vector); }

}  // namespace nybble::cpu
#endif
