// Stages the lines of an operand that only passes through L1, and so is never transposed.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/stream.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/scales-inl.h"
#include "cpu/gemm/stage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kLineBytes = 4 * kWordsPerPanel;

template <class T>
void stage_floats(const GemmInput& x, int part, const Region& region, Index words, T* staged) {
  constexpr Index kWidth = kLineBytes / sizeof(T);
  if (!is_as_packed<T>(x) || x.plain.col_stride != 1) {
    stage(x, part, region, staged, kWidth);
    return;
  }
  const T* line = pointer_cast<const T>(x.plain.at(region.row, region.col));
  const auto [rows, cols, stride] = std::array{region.rows, region.cols, x.plain.row_stride};
  for (Index row = 0; row < rows; ++row) {
    read_run(line + row * stride, cols, staged + row * kWidth, words * 4 / static_cast<Index>(sizeof(T)));
  }
}

template <bool kIsE2M1>
HWY_INLINE void stage_integers(const QuantizedMatrix& q, const Region region, Index words, u8* HWY_RESTRICT staged) {
  const u8* codes = q.codes_at(region.row, region.col);
  const Index row_bytes = q.row_bytes;
  const Index whole = region.cols / kChunk * kChunk;
  for (Index row = 0; row < region.rows; ++row, codes += row_bytes, staged += kLineBytes) {
    const auto put = [&](Index col, Index count) NYBBLE_LAMBDA {
      const U8s bytes = load_codes<kIsE2M1>(codes, col, count);
      hn::Store(kIsE2M1 ? Int8Family::e2m1_plus<Int8Family::offset(true)>(bytes)
                        : hn::Add(bytes, hn::Set(kU8, Int8Family::offset(false))),
                kU8, staged + col);
    };
    Index col = 0;
#pragma GCC unroll 4
    for (; col < whole; col += kChunk) {
      put(col, kChunk);
    }
    for (; col < 4 * words; col += kChunk) {
      put(col, region.cols - col);
    }
  }
}

void stage_scales(const GemmInput& x, const Region& region, const PanelLayout& layout, float* HWY_RESTRICT out) {
  const Index periods = ceil_div(region.cols, layout.period);
  const float unit = x.q && layout.family == Family::kInt8 ? Int8Family::unit(x.q->scheme.format) : 1;
  if (!x.q || !x.on_partial_sums) {
    std::fill_n(out, kLanes * kMostPeriods, unit);
    return;
  }
  const QuantizedMatrix q = *x.q;  // which no store can change
  std::fill(out + region.rows * kMostPeriods, out + kLanes * kMostPeriods, unit);
  if (Index{1} << q.col_shift == layout.period) {
    const ScaleRuns runs(q);
    const auto read = [&](Index count) NYBBLE_LAMBDA {
      for (Index row = 0; row < region.rows; ++row) {
        runs.read(q.scale_index(region.row + row, region.col), count, unit, out + row * kMostPeriods);
      }
    };
    periods == 16 ? read(16) : (periods == 32 ? read(32) : read(periods));  // a constant leaves no loop
    return;
  }
  const ScaleReader scales(q);
  for (Index row = 0; row < region.rows; ++row) {
    for (Index i = 0; i < periods; ++i) {
      out[row * kMostPeriods + i] = unit * scales[q.scale_index(region.row + row, region.col + i * layout.period)];
    }
  }
}

void stage_lines(const GemmInput& x, int part, const Region& region, const PanelLayout& layout, std::byte* staged) {
  const Index words = layout.words(region.cols);
  if (layout.family == Family::kFloat32) {
    stage_floats(x, part, region, words, pointer_cast<float>(staged));
  } else if (layout.family == Family::kBFloat16) {
    if constexpr (kHasDotProducts) {
      stage_floats(x, part, region, words, pointer_cast<BFloat16>(staged));
    }
  } else if constexpr (kHasInt8) {
    const QuantizedMatrix& q = *x.q;  // NOLINT(bugprone-unchecked-optional-access)
    q.is_packed() ? stage_integers<true>(q, region, words, pointer_cast<u8>(staged))
                  : stage_integers<false>(q, region, words, pointer_cast<u8>(staged));
  }
  zero_rows(staged, region.rows, kLanes, kLineBytes);
  if (layout.period != 0) {
    stage_scales(x, region, layout, pointer_cast<float>(staged + staged_scales(kLanes)));
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

Stage* stage_kernel() { return NYBBLE_KERNEL(stage_lines); }

}  // namespace nybble::cpu
#endif
