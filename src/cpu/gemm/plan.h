// Which micro-kernel a product runs on, and where each scale is applied.
#pragma once

#include "core/gemm_call.h"

namespace nybble::cpu {

/// A micro-kernel multiplies 32-bit words of one float32, two bfloat16 or four int8.
enum class Family : std::uint8_t { kFloat32, kBFloat16, kInt8 };

constexpr Index elements_per_word(Family family) { return Index{1} << static_cast<int>(family); }

inline constexpr Index kWordsPerPanel = 128;  // at most, so that a register tile's panels fit in L1

inline constexpr Index kMostDotRows = 8;
inline constexpr Index kMostPlainDotRows = 4;

/// What the active target can do.
struct KernelTraits {
  Index lanes;      ///< and so rows in a packed panel
  Index tile_rows;  ///< of one register tile
  Index tile_panels;
  bool has_bfloat16;
  bool has_int8;
  bool has_vnni;  ///< without it, two products must fit 16 bits
};

/// One operand, seen as `rows` lines of `depth` elements to sum over.
struct GemmInput {
  GemmInput(const GemmOperand& x, const GemmCall& call);

  Matrix plain;  ///< in that orientation, unless the operand is quantized
  std::optional<QuantizedMatrix> q;
  bool transposed = false;  ///< whether the rows of `q` run across the lines
  Index rows = 0;
  Index depth = 0;
  Precision precision = Precision::kFloat32;  ///< how a float32 operand is cut into parts
  int parts = 1;

  // The plan's choices. Scales that are in neither place multiply whole lines, in the epilogue.
  Scaling in_values = Scaling::kNone;
  bool on_partial_sums = false;
  bool power_of_two_scales = false;  ///< of those on partial sums

  /// Whether neighbours in memory belong to neighbouring lines.
  [[nodiscard]] bool runs_across_lines() const {
    return q ? transposed : plain.col_stride != 1 && plain.row_stride == 1;
  }
};

/// The orders of summing that a call can force, instead of the one that its shape and types give.
enum class ForcedOrder : std::uint8_t { kNone, kFloat32, kPanels };

struct GemmPlan {
  bool is_dot = false;  ///< whether lanes run along the sum, for a few tokens; there are then no panels
  Family family = Family::kFloat32;
  Index period = 0;       ///< elements in each partial sum that is scaled; 0 if none is
  Index panel_depth = 0;  ///< elements that are summed from zero before they join the total
  numerics::Terms terms;
};

/// Chooses the narrowest family that holds both operands exactly, and completes them. Only shapes, schemes and the
/// range of the scales enter into it, so the order of the sums does not depend on threads or tiles.
GemmPlan plan_gemm(GemmInput& a, GemmInput& w, const KernelTraits& traits, ForcedOrder forced);

/// The most rows with which a problem takes a dot kernel; -1 if it never does.
Index most_dot_rows(const tuning::GemmProblem& problem);

/// All of two operands that the choice of a kernel depends on.
tuning::GemmProblem problem_of(const GemmInput& a, const GemmInput& w);

/// Fills `out` with the factor that the epilogue owes each of `count` lines.
void line_factors(const GemmInput& x, Index first, Index count, float* out);

}  // namespace nybble::cpu
