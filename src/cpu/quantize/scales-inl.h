// The scales of a tile. The loops here call the scalar rules of numerics/, and the compiler vectorises them.
#if defined(NYBBLE_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_SCALES_INL_H
#undef NYBBLE_SCALES_INL_H
#else
#define NYBBLE_SCALES_INL_H
#endif

#include "cpu/quantize/amax-inl.h"
#include "cpu/quantize/four_over_six-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Gives each block the entry of its line.
inline void spread_lines(const float* per_line, Axis axis, Region region, Grid grid, float* out) {
  for (Index row = 0; row < grid.rows; ++row, out += grid.cols) {
    if (axis == Axis::kRow) {
      std::fill_n(out, grid.cols, per_line[region.row + row]);
    } else {
      std::fill(std::copy_n(per_line + region.col, region.cols, out), out + grid.cols, 0.0F);
    }
  }
}

template <class T>
void gather_amaxes(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, float* out) {
  const QuantizedMatrix& q = target.q;
  if (q.scheme.block.along != Block::kWhole) {
    blocks_amax(tile, q.row_shift, q.col_shift, out);
  } else if (target.amax.out == nullptr) {  // the tile holds whole rows
    for (Index row = 0; row < grid.rows; ++row) {
      out[row] = rows_amax(tile, row, 1);
    }
  } else if (target.amax.per_line) {
    spread_lines(target.amax.out, q.axis, tile.region, grid, out);
  } else {
    out[0] = *target.amax.out;
  }
}

template <class Rule>
HWY_NOINLINE void apply_one_level(Rule rule, Index count, const TileWorkspace& workspace) {
  apply_rule(count, workspace.multipliers, workspace.stored,
             [rule, amax = workspace.amax](Index i) HWY_ATTR { return rule(amax[i]); });
}

/// `workspace.globals` holds the global scale of each block, unless the tensor has just one.
inline void apply_two_levels(const QuantizedMatrix& q, Index count, const TileWorkspace& workspace) {
  const numerics::Nvfp4Rule rule = q.scheme.two_level_rule();
  const float* amax = workspace.amax;
  const float* globals = workspace.globals;
  if (q.scheme.rule == ScaleRule::kNvfp4Torchao) {
    apply_rule(count, workspace.multipliers, workspace.stored,
               [=](Index i) HWY_ATTR { return rule.torchao(amax[i], globals[i]); });
  } else if (q.one_global) {
    apply_rule(count, workspace.multipliers, workspace.stored,
               [=, global = *q.globals](Index i) HWY_ATTR { return rule(amax[i], global); });
  } else {
    apply_rule(count, workspace.multipliers, workspace.stored,
               [=](Index i) HWY_ATTR { return rule(amax[i], globals[i]); });
  }
}

/// Fills `workspace.multipliers` and `workspace.stored` for every block of the tile.
template <class T>
void compute_scales(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  const QuantizedMatrix& q = target.q;
  const Scheme& scheme = q.scheme;
  const numerics::FormatSpec element = numerics::spec(scheme.format);
  const Index count = grid.count();
  gather_amaxes(tile, target, grid, workspace.amax);
  std::fill(workspace.amax + count, workspace.amax + round_up(count, kLanes), 1.0F);
  switch (scheme.rule) {
    case ScaleRule::kExact:
    case ScaleRule::kPow2:
      return apply_one_level(numerics::Float32Rule{element.max, scheme.amax_floor, target.largest_multiplier,
                                                   scheme.rule == ScaleRule::kPow2},
                             count, workspace);
    case ScaleRule::kUp:
      return apply_one_level(numerics::MxRule<ScaleRule::kUp>{element}, count, workspace);
    case ScaleRule::kFloor:
      return apply_one_level(numerics::MxRule<ScaleRule::kFloor>{element}, count, workspace);
    case ScaleRule::kEven:
      return apply_one_level(numerics::MxRule<ScaleRule::kEven>{element}, count, workspace);
    case ScaleRule::kNvfp4:
    case ScaleRule::kNvfp4Torchao:
      break;
  }
  if (!q.one_global) {
    spread_lines(q.globals + q.first_line, q.axis, tile.region, grid, workspace.globals);
  } else if (scheme.rule != ScaleRule::kNvfp4 || scheme.four_over_six != FourOverSix::kOff) {
    std::fill_n(workspace.globals, round_up(count, kLanes), q.globals != nullptr ? *q.globals : 1.0F);
  }
  if (scheme.four_over_six != FourOverSix::kOff) {
    apply_four_over_six(tile, q, grid, workspace);
  } else {
    apply_two_levels(q, count, workspace);
  }
}

/// Writes the scales of the blocks that start in `region`.
inline void store_scales(const u32* stored, Grid grid, Region region, const QuantizedMatrix& q) {
  const auto starts_block = [](Index at, int shift) { return (at >> shift << shift) == at; };
  if (!starts_block(region.row, q.row_shift) || !starts_block(region.col, q.col_shift)) {
    return;
  }
  Index cols = ((region.cols - 1) >> q.col_shift) + 1;
  if (cols == grid.cols && cols == q.scale_cols) {
    cols = grid.count();
    grid.rows = 1;
  }
  for (Index row = 0; row < grid.rows; ++row, stored += grid.cols) {
    const Index first = q.scale_index(region.row, region.col) + row * q.scale_cols;
    for (Index i = 0; i < cols; i += kLanes) {
      const U32s scales = hn::LoadU(kU32, stored + i);
      if (q.scheme.scale_format) {
        store_up_to(hn::TruncateTo(kQuarterU8, scales), kQuarterU8, pointer_cast<u8>(q.scales) + first + i, cols - i);
      } else {
        store_up_to(scales, kU32, pointer_cast<u32>(q.scales) + first + i, cols - i);
      }
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
