// What the GEMM's driver hands to its kernels.
#pragma once

#include "cpu/gemm/ahead.h"
#include "cpu/gemm/plan.h"

namespace nybble::cpu {

/// What is known of an int8 panel's scales. A tile runs as fast as the least of its panels allows.
enum class PanelScales : std::uint8_t {
  kAny,
  kPowersOfTwo,  ///< and so, if the panel is in the lanes, its sums can be counted in units of them
  kFolded,       ///< their differences went into the values, so one serves all periods
};

/// A panel is one vector's worth of lines, `panel_depth` deep, as a run of vectors with one word from each line. Both
/// operands are packed like this. After the values come a vector of scales for each period and, for int8, the
/// `starts` of each period's sums and of their total, and its `PanelScales`. Starts cancel the other operand's offset.
struct PanelLayout {
  PanelLayout(const GemmPlan& plan, Index lanes, const GemmInput& broadcast)
      : family(plan.family),
        broadcasts_e2m1(broadcast.q && broadcast.q->is_packed()),
        period(plan.period),
        period_words(period / elements_per_word(family)) {
    const Index vector = 4 * lanes;
    const Index periods = period == 0 ? 0 : plan.panel_depth / period;
    scales = plan.panel_depth / elements_per_word(family) * vector;
    starts = scales + periods * vector;
    total_start = starts + (family == Family::kInt8 ? periods * vector : 0);
    kind = total_start + vector;
    bytes = (ceil_div(kind + 1, 64) | 1) * 64;  // an odd number of cache lines spreads panels over the cache's sets
  }

  /// The words of each line that hold `depth` elements.
  [[nodiscard]] Index words(Index depth) const {
    const Index unit = std::max(period, elements_per_word(family));  // a power of two
    return ((depth + unit - 1) & -unit) >> static_cast<int>(family);
  }

  /// Those of them that hold more than padding.
  [[nodiscard]] Index filled_words(Index depth) const {
    return (depth + elements_per_word(family) - 1) >> static_cast<int>(family);
  }

  Family family;
  bool broadcasts_e2m1;
  Index period;
  Index period_words;
  Index scales;  ///< offsets in bytes
  Index starts;
  Index total_start;
  Index kind;
  Index bytes;
};

/// The lines that are packed at a time, if memory runs across them.
inline constexpr Index kMaxPackLines = 256;

/// How many of `left` panels the next register tile takes. One alone would be bound by its loads.
constexpr Index panels_in_tile(Index left, Index most) {
  return left == most + 1 && most > 2 ? most - 1 : std::min(left, most);
}

/// Staged lines stay in their own order, with no transposition: `kWordsPerPanel` words for each of a vector's worth of
/// lines, and then `kMostPeriods` scales for each.
inline constexpr Index kMostPeriods = 32;
constexpr Index staged_scales(Index lanes) { return lanes * kWordsPerPanel * 4; }
inline constexpr Index kStagedBytes = staged_scales(16) + 16 * 4 * kMostPeriods;

enum class Side : std::uint8_t { kA, kW };

/// How the micro-kernel reads an operand: a word at a time, or a vector.
enum class Use : std::uint8_t { kBroadcast, kLanes };

// Regions go by reference. A copy reads fields that were just stored, and so waits for every store before them.

/// Packs one part of `region` of `x`, whose columns are the depth, into consecutive panels.
using Pack = void(const GemmInput& x, Use use, int part, const Region& region, const PanelLayout& layout,
                  std::byte* panels);
/// Stages the lines of one panel, of an operand whose memory runs along them.
using Stage = void(const GemmInput& x, int part, const Region& region, const PanelLayout& layout, std::byte* staged);

/// What becomes of finished sums; see MatmulOptions. Everything starts at the same corner of the output, and the
/// arrays for columns are padded to whole vectors.
struct Epilogue {
  Matrix out;
  const float* row_factors = nullptr;
  const float* col_factors = nullptr;
  const float* bias = nullptr;

  bool is_plain = true;  ///< whether nothing below is set
  const float* alphas = nullptr;
  float beta = 0;
  std::optional<Matrix> c;
  std::optional<Matrix> aux;
  Activation activation = Activation::kIdentity;
  const Formula* formula = nullptr;
  bool backward = false;
  numerics::u32* amax = nullptr;  ///< this thread's own
  float* column_sums = nullptr;   ///< one row for each tile's rows
  Index column_sums_stride = 0;
};

/// Finishes up to one tile's rows. `tile` holds a vector for each row, and `panel_floats` later the next columns.
using FinishTile = void(float* tile, Index panel_floats, const Region& region, const Epilogue& epilogue);

/// The product of a run of `a`'s panels and a run of `w`'s, for one panel depth.
struct BlockJob {
  const std::byte* a;
  const std::byte* w;
  Index rows;
  Index cols;
  Index depth;
  float* sums;  ///< the running totals, tile by tile
  bool is_first;
  const Epilogue* epilogue;  ///< set for the last pass, whose totals go there and not back to `sums`
};

/// The product of one panel's worth of staged lines and a run of panels, for one panel depth.
struct StagedJob {
  const std::byte* staged;
  const std::byte* panels;
  Index panel_count;
  Index depth;
  float* sums;  ///< a square of the staged lines by each panel's
  bool is_first;
};

/// The room for one token of a DotJob, or one decoded line.
constexpr Index token_bytes(Index depth) { return 4 * round_up(depth, 128) + 192; }

inline constexpr Index kDotLookahead = 10240;  ///< bytes, which cover the latency of memory at full speed
inline constexpr Index kDotScales = 2048;
inline constexpr Index kPlainDotLines = 4;
/// For a few decoded lines, `kDotScales` scales, or 16 sums of each token for each of a strip's `lines`.
inline Index dot_scratch_bytes(const GemmInput& w, Index lines) {
  return w.runs_across_lines() ? 64 * kMostPlainDotRows * lines
                               : kPlainDotLines * token_bytes(w.depth) + 4 * kDotScales;
}

/// The product of a few tokens and some of `w`'s lines, to the whole depth: up to a vector's worth, unless it is plain.
struct DotJob {
  const std::byte* tokens;  ///< from `OrderToken`
  Index token_count;
  const GemmInput& w;
  Index first_line;
  Index lines;
  Family family;
  std::byte* scratch;
  float* sums;  ///< a vector for each token, and `kMostPlainDotRows` vectors later those of the next lines
};

/// Puts one row among `tokens`, which have `token_bytes` for each part of `w`.
using OrderToken = void(const GemmInput& a, Index row, const GemmInput& w, Family family, std::byte* tokens);
using MultiplyDots = void(const DotJob& job);
struct DotKernels {
  OrderToken* order_token;
  MultiplyDots* multiply;
};

using MultiplyBlock = void(const BlockJob& job, const PanelLayout& layout, AheadQueue& ahead, FinishTile* finish);
using MultiplyStaged = void(const StagedJob& job, const PanelLayout& layout, AheadQueue& ahead);
/// Finishes the squares of a StagedJob. The staged lines are the rows of `region` or, if they are `w`'s, its columns.
using FinishSquares = void(float* sums, Side staged, const Region& region, const Epilogue& epilogue);
/// Widens a vector of any type and stride to float32, padded to a multiple of 64.
using ReadVector = void(const Matrix& x, float* out);

KernelTraits kernel_traits();
Pack* pack_kernel();
Stage* stage_kernel();
MultiplyBlock* multiply_block_kernel();
MultiplyStaged* multiply_staged_kernel();
DotKernels float_dot_kernels();
DotKernels integer_dot_kernels();
inline DotKernels dot_kernels(Family family) {
  return family == Family::kInt8 ? integer_dot_kernels() : float_dot_kernels();
}
MultiplyDots* multiply_plain_dots_kernel();
FinishTile* finish_tile_kernel();
FinishSquares* finish_squares_kernel();
ReadVector* read_vector_kernel();

}  // namespace nybble::cpu
