// What the GEMM's driver hands to its kernels.
#pragma once

#include "cpu/gemm/plan.h"

namespace nybble::cpu {

/// What is known of an int8 panel's scales. A tile runs as fast as the least of its panels allows.
enum class PanelScales : std::uint8_t {
  kAny,
  kPowersOfTwo,  ///< and so two of them multiply by an integer addition, which needs no multiplier
  kFolded,       ///< their differences went into the values, so one serves all periods
};

/// A panel is one vector's worth of lines, `panel_depth` deep, as a run of vectors with one word from each line. Both
/// operands are packed like this. After the values come a vector of scales for each period and, for int8, a vector
/// that cancels `a`'s unsigned offset for each period and for all of them, and its `PanelScales`.
struct PanelLayout {
  PanelLayout(const GemmPlan& plan, Index lanes)
      : family(plan.family), period(plan.period), period_words(period / elements_per_word(family)) {
    const Index vector = 4 * lanes;
    const Index periods = period == 0 ? 0 : plan.panel_depth / period;
    scales = plan.panel_depth / elements_per_word(family) * vector;
    corrections = scales + periods * vector;
    total_correction = corrections + (family == Family::kInt8 ? periods * vector : 0);
    kind = total_correction + vector;
    bytes = (ceil_div(kind + 1, 64) | 1) * 64;  // an odd number of cache lines spreads panels over the cache's sets
  }

  /// The words of each line that hold `depth` elements.
  [[nodiscard]] Index words(Index depth) const {
    return ceil_div(period == 0 ? depth : round_up(depth, period), elements_per_word(family));
  }

  Family family;
  Index period;
  Index period_words;
  Index scales;  ///< offsets in bytes
  Index corrections;
  Index total_correction;
  Index kind;
  Index bytes;
};

/// The most lines that one call of `Pack` takes.
inline constexpr Index kMaxPackLines = 256;

enum class Side : std::uint8_t { kA, kW };

/// Packs `region` of `x`, whose columns are the depth, into consecutive panels.
using Pack = void(const GemmInput& x, Side side, Region region, const PanelLayout& layout, std::byte* panels);

/// out = sum * row_factor * col_factor + bias. The last two arrays are padded to whole vectors.
struct Epilogue {
  Matrix out;
  const float* row_factors;
  const float* col_factors;
  const float* bias;
};

/// The product of a run of `a`'s panels and a run of `w`'s, for one panel depth.
struct BlockJob {
  const std::byte* a;
  const std::byte* w;
  Region region;  ///< of the output
  Index depth;
  float* sums;  ///< the running totals of the region, tile by tile
  bool is_first;
  const Epilogue* epilogue;  ///< set for the last panel depth, whose totals go there and not back to `sums`
};

using MultiplyBlock = void(const BlockJob& job, const PanelLayout& layout);
/// Widens a vector of any type and stride to float32, padded to a multiple of 64.
using ReadVector = void(const Matrix& x, float* out);

KernelTraits kernel_traits();
Pack* pack_kernel();
MultiplyBlock* multiply_kernel();
ReadVector* read_vector_kernel();

}  // namespace nybble::cpu
