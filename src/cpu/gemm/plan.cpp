#include "cpu/gemm/plan.h"

#include <algorithm>
#include <limits>

namespace nybble::cpu {
namespace {

using numerics::u32;

/// Bounds on the binary exponents of an operand's scales. Both include 0, so they also bound any subset of them.
struct ScaleRange {
  int lowest = 0;
  int highest = 0;
  bool powers_of_two = true;
};

// Zero and NaN scales have no exponent, and come out right in any kernel.
ScaleRange range_of(std::span<const float> scales) {
  u32 lowest = numerics::to_bits(1.0F);
  u32 highest = lowest;
  u32 mantissas = 0;
  for (const float scale : scales) {
    const u32 bits = numerics::magnitude_bits(scale);
    const bool counts = bits != 0 && bits <= numerics::kInfBits;
    lowest = std::min(lowest, counts ? bits : lowest);
    highest = std::max(highest, counts ? bits : highest);
    mantissas |= counts ? numerics::to_bits(scale) & (numerics::kMantissaMask | numerics::kSignBit) : 0;
  }
  return {static_cast<int>(lowest >> 23) - 127, static_cast<int>(highest >> 23) - 127, mantissas == 0};
}

bool is_zero_block(const QuantizedMatrix& q, Index scale_row, Index scale_col) {
  const auto end = [](Index block, int shift, Index size) { return std::min((block + 1) << shift, size); };
  const numerics::FormatSpec format = numerics::spec(q.scheme.format);
  const u32 magnitude = format.is_integer() ? ~0U : format.sign_bit() - 1;
  const Index first_col = scale_col << q.col_shift;
  const Index cols = end(scale_col, q.col_shift, q.cols) - first_col;
  u32 seen = 0;
  for (Index row = scale_row << q.row_shift; row < end(scale_row, q.row_shift, q.rows); ++row) {
    if (q.is_packed() && cols % 2 != 0) {
      seen |= q.code(row, first_col + cols - 1);
    }
    std::uint8_t bytes = 0;
    for (const std::uint8_t byte : std::span(q.codes_at(row, first_col), q.is_packed() ? cols / 2 : cols)) {
      bytes |= byte;
    }
    seen |= q.is_packed() ? bytes | (bytes >> 4) : bytes;
  }
  return (seen & magnitude) == 0;
}

ScaleRange range_of_e8m0(const QuantizedMatrix& q) {
  const std::span codes(static_cast<const std::uint8_t*>(static_cast<const void*>(q.scales)),
                        q.scale_rows * q.scale_cols);
  // Wrapping by one moves code 0 out of the minimum, and NaN out of the maximum.
  std::uint8_t below = 126;
  std::uint8_t above = 128;
  std::uint8_t smallest = 127;
  for (const std::uint8_t code : codes) {
    below = std::min(below, static_cast<std::uint8_t>(code - 1));
    above = std::max(above, static_cast<std::uint8_t>(code + 1));
    smallest = std::min(smallest, code);
  }
  ScaleRange range{below - 126, above - 128};
  // Blocks of zeros have code 0 too, and they are common.
  for (Index i = 0; smallest == 0 && i < std::ssize(codes); ++i) {
    if (codes[i] == 0 && !is_zero_block(q, i / q.scale_cols, i % q.scale_cols)) {
      range.lowest = -127;
      break;
    }
  }
  return range;
}

ScaleRange range_of(const GemmInput& x) {
  if (!x.q) {
    return {-24, 24};  // room for ordinary values beside the other operand's scales
  }
  const QuantizedMatrix& q = *x.q;
  if (!q.scheme.scale_format) {
    return range_of({static_cast<const float*>(static_cast<const void*>(q.scales)),
                     static_cast<std::size_t>(q.scale_rows * q.scale_cols)});
  }
  if (q.scheme.scale_format == Format::kE8M0) {
    return range_of_e8m0(q);
  }
  ScaleRange global;
  if (q.globals != nullptr) {
    const Index last = q.first_line + (q.axis == Axis::kRow ? q.rows : q.cols) - 1;
    global = range_of({q.globals, static_cast<std::size_t>(q.one_global ? 1 : last / q.lines_per_global + 1)});
    if (q.global_form == GlobalForm::kDivisor) {
      global = {-global.highest - 1, -global.lowest};
    }
  }
  return {global.lowest - 22, global.highest + 9, false};  // FP8 block scales, and an amax's division by the range
}

// Whether every value, product and sum stays a normal number when the scales are applied apart from the elements.
// The bfloat16 instruction flushes subnormals, and a product of two scales could leave float32's range.
bool is_moderate(ScaleRange a, ScaleRange w) { return a.lowest + w.lowest >= -100 && a.highest + w.highest <= 80; }

bool blocks_follow_sum(const GemmInput& x) {
  const QuantizedMatrix& q = *x.q;  // NOLINT(bugprone-unchecked-optional-access)
  return (q.axis == Axis::kColumn) == x.transposed || (q.scheme.block.across == q.scheme.block.along && q.one_global);
}

/// The narrowest family that holds an operand, or its parts, exactly.
Family narrowest(const tuning::OperandType& x, Precision precision) {
  if (x.scheme) {
    const bool has_integers = x.scheme->format == Format::kE2M1 || x.scheme->format == Format::kInt8;
    const Family narrow = has_integers ? Family::kInt8 : Family::kBFloat16;
    // FP8 scales go into the values exactly, whichever way their blocks run.
    const bool fits_anyway =
        x.scheme->scale_format && x.scheme->global_scope != GlobalScope::kRow && x.scheme->block.along != Block::kWhole;
    return x.blocks_follow_sum ? narrow : (fits_anyway ? Family::kBFloat16 : Family::kFloat32);
  }
  const bool is_cut = x.dtype == DType::kFloat32 && precision != Precision::kFloat32;
  const bool fits = x.dtype == DType::kBFloat16 || (is_cut && !numerics::has_tf32_parts(precision));
  return fits ? Family::kBFloat16 : Family::kFloat32;
}

tuning::OperandType type_of(const GemmInput& x, bool is_b) {
  tuning::OperandType type{.dtype = x.plain.dtype, .transposed = x.runs_across_lines() != is_b};
  if (x.q) {
    type.scheme = x.q->scheme;
    type.scheme->global_scope = x.q->one_global ? type.scheme->global_scope : GlobalScope::kRow;
    type.blocks_follow_sum = blocks_follow_sum(x);
  }
  return type;
}

/// The family of a problem whose scales are moderate.
Family family_of(const tuning::GemmProblem& problem, const KernelTraits& traits) {
  const Family family = std::min(narrowest(problem.a, problem.precision), narrowest(problem.b, problem.precision));
  const auto is_small = [](const tuning::OperandType& x) { return x.scheme && x.scheme->format == Format::kE2M1; };
  if (family == Family::kInt8 && traits.has_int8 && (traits.has_vnni || is_small(problem.a) || is_small(problem.b))) {
    return family;
  }
  return traits.has_bfloat16 ? std::min(family, Family::kBFloat16) : Family::kFloat32;
}

/// Tokens of integers under powers of two, against E2M1 weights whose blocks each fill a lane.
bool has_integer_dots(const tuning::GemmProblem& problem, const KernelTraits& traits) {
  constexpr Index kShortestSum = 256;
  if (!problem.a.scheme || !problem.b.scheme || family_of(problem, traits) != Family::kInt8) {
    return false;
  }
  const Scheme& a = *problem.a.scheme;
  const Scheme& w = *problem.b.scheme;
  return problem.k >= kShortestSum && w.format == Format::kE2M1 && (w.block.along == 16 || w.block.along == 32) &&
         a.scale_format == Format::kE8M0 && a.block.along >= w.block.along;
}

Index block_length(const GemmInput& x) { return x.q ? x.q->scheme.block.along : Block::kWhole; }

void place_scales(GemmInput& x, Family family, ScaleRange range) {
  x.power_of_two_scales = range.powers_of_two || block_length(x) == Block::kWhole;
  if (family == Family::kFloat32) {
    x.in_values = Scaling::kAll;
  } else if (x.q && block_length(x) != Block::kWhole) {
    // Bfloat16 has 8 significant bits: enough for an element's 4 times an FP8 scale's 4.
    const bool exact = family == Family::kBFloat16 && (range.powers_of_two || x.q->scheme.scale_format.has_value());
    x.in_values = exact ? Scaling::kBlock : Scaling::kNone;
    x.on_partial_sums = !exact;
  }
}

/// The exponents of the largest magnitude in each of a few plain rows.
ScaleRange range_of_rows(const Matrix& x) {
  std::array<float, kMostDotRows> largest{};
  const auto scan = [&]<class Bits>(Bits /*unused*/) {
    for (Index row = 0; row < x.rows; ++row) {
      const auto* values = static_cast<const Bits*>(static_cast<const void*>(x.at(row, 0)));
      Bits most = 0;
      for (Index col = 0; col < x.cols; ++col) {
        most = std::max<Bits>(most, values[col * x.col_stride] & std::numeric_limits<Bits>::max());
      }
      largest[row] = numerics::from_bits(static_cast<u32>(most) << (32 - 8 * sizeof(Bits)));
    }
  };
  if (x.dtype != DType::kFloat16) {  // which has no extremes
    x.dtype == DType::kFloat32 ? scan(std::int32_t{}) : scan(std::int16_t{});
  }
  return range_of(largest);
}

GemmPlan plan_dots(GemmInput& a, GemmInput& w, GemmPlan plan, const KernelTraits& traits) {
  plan.is_dot = true;
  plan.panel_depth = a.depth;
  if (!w.q) {
    plan.family = Family::kFloat32;
    a.in_values = w.in_values = Scaling::kAll;
    return plan;
  }
  const QuantizedMatrix& q = *w.q;
  const ScaleRange a_range = a.q ? range_of(a) : range_of_rows(a.plain);
  // Block scales meet float32 partial sums alone, unless `a` owes a factor too. Reading them all would take long.
  const bool a_owes = a.q && (block_length(a) == Block::kWhole || a.q->globals != nullptr);
  const bool meets_no_scale = block_length(w) != Block::kWhole && q.globals == nullptr && !a_owes;
  const bool moderate = is_moderate(a_range, meets_no_scale ? ScaleRange{} : range_of(w));
  const bool spans_vectors = block_length(w) == Block::kWhole || block_length(w) >= 4 * traits.lanes;
  const bool has_lookup = moderate && (q.is_packed() || traits.has_bfloat16 || spans_vectors);

  if (moderate && has_integer_dots(problem_of(a, w), traits)) {
    return plan;
  }
  const bool narrow = has_lookup && traits.has_bfloat16 && plan.family != Family::kFloat32;
  plan.family = narrow ? Family::kBFloat16 : Family::kFloat32;
  place_scales(a, plan.family, a_range);
  if (a.on_partial_sums) {
    plan.family = Family::kFloat32;
    a.in_values = Scaling::kAll;
  }
  w.in_values = has_lookup ? Scaling::kNone : Scaling::kAll;
  return plan;
}

}  // namespace

GemmInput::GemmInput(const GemmOperand& x, const GemmCall& call)
    : plain(x.plain), transposed(x.transposed), rows(x.lines), depth(x.depth) {
  if (x.q != nullptr && depth != 0) {  // an empty sum has no scale to read
    q = matrix_of(*x.q, x.part, x.parts);
    depth = transposed ? q->rows : q->cols;
    const Index last = q->first_line + (q->axis == Axis::kRow ? q->rows : q->cols) - 1;
    if (!q->one_global && q->first_line / q->lines_per_global == last / q->lines_per_global) {  // as an expert's
      q->globals += last / q->lines_per_global;
      q->one_global = true;
    }
  } else if (call.narrows(x)) {
    precision = call.precision;
    parts = numerics::part_count(precision);
  }
}

Index most_dot_rows(const tuning::GemmProblem& problem) {
  constexpr Index kShortestSum = 64;
  if (problem.k < kShortestSum || (problem.a.scheme && problem.a.transposed)) {
    return -1;
  }
  if (!problem.b.scheme) {
    return kMostPlainDotRows;
  }
  const bool fits = problem.b.transposed && problem.b.blocks_follow_sum && numerics::part_count(problem.precision) == 1;
  return fits ? kMostDotRows : -1;
}

tuning::GemmProblem problem_of(const GemmInput& a, const GemmInput& w) {
  return {.k = a.depth, .a = type_of(a, false), .b = type_of(w, true), .precision = std::max(a.precision, w.precision)};
}

GemmPlan plan_gemm(GemmInput& a, GemmInput& w, const KernelTraits& traits, ForcedOrder forced) {
  const tuning::GemmProblem problem = problem_of(a, w);
  GemmPlan plan{.family = forced == ForcedOrder::kFloat32 ? Family::kFloat32 : family_of(problem, traits),
                .terms = numerics::terms_of(a.parts, w.parts)};
  if (forced == ForcedOrder::kNone && a.rows <= most_dot_rows(problem)) {
    return plan_dots(a, w, plan, traits);
  }
  const bool narrow = plan.family != Family::kFloat32;
  const ScaleRange a_range = narrow ? range_of(a) : ScaleRange{};
  const ScaleRange w_range = narrow ? range_of(w) : ScaleRange{};
  if (!is_moderate(a_range, w_range)) {
    plan.family = Family::kFloat32;
  }
  place_scales(a, plan.family, a_range);
  place_scales(w, plan.family, w_range);

  Index alignment = 64;
  plan.period = plan.family == Family::kInt8 ? alignment : 0;
  for (const GemmInput* x : {&a, &w}) {
    alignment = std::max(alignment, block_length(*x));
    if (x->on_partial_sums) {
      plan.period = plan.period == 0 ? block_length(*x) : std::min(plan.period, block_length(*x));
    }
  }
  const Index depth = std::max<Index>(a.depth, 1);
  const Index deepest = kWordsPerPanel * elements_per_word(plan.family);
  plan.panel_depth = round_up(ceil_div(depth, ceil_div(depth, deepest)), std::min(alignment, deepest));
  return plan;
}

void line_factors(const GemmInput& x, Index first, Index count, float* out) {
  if (!x.q || x.in_values == Scaling::kAll) {
    std::fill_n(out, count, 1.0F);
    return;
  }
  const QuantizedMatrix& q = *x.q;
  const ScaleReader scales(q);
  const float range = q.scheme.two_level_rule().range();
  const auto factor = [&](Index line) {
    if (q.scheme.block.along == Block::kWhole) {
      return scales[q.scheme.block == Block::row() ? line : 0];
    }
    return q.globals != nullptr ? numerics::apply_global(1, q.global(line), q.global_form, range) : 1.0F;
  };
  if (q.one_global && q.scheme.block != Block::row()) {
    std::fill_n(out, count, factor(0));
    return;
  }
  for (Index line = 0; line < count; ++line) {
    out[line] = factor(first + line);
  }
}

}  // namespace nybble::cpu
