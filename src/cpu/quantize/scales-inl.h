// The scales of a tile. The loops here call the scalar rules of numerics/, and the compiler vectorises them.
#if defined(NYBBLE_SCALES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_SCALES_INL_H
#undef NYBBLE_SCALES_INL_H
#else
#define NYBBLE_SCALES_INL_H
#endif

#include "cpu/quantize/amax-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// The blocks of a tile, padding included, in the row-major order of every per-block buffer.
struct Grid {
  Index rows;
  Index cols;

  [[nodiscard]] Index count() const { return rows * cols; }
};

template <class T>
Grid grid_of(const Tile<T>& tile, const QuantizedMatrix& q) {
  return {((tile.region.rows - 1) >> q.row_shift) + 1, ((tile.width - 1) >> q.col_shift) + 1};
}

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

/// Stores `rule(block)` for whole vectors of blocks. The buffers have room for that.
template <class Rule>
HWY_INLINE void apply_rule(Index count, float* HWY_RESTRICT multipliers, u32* HWY_RESTRICT stored, Rule rule) {
  const Index padded = round_up(count, kLanes);
  NYBBLE_INDEPENDENT_ITERATIONS
  for (Index i = 0; i < padded; ++i) {
    const numerics::BlockScale scale = rule(i);
    multipliers[i] = scale.multiplier;
    stored[i] = scale.stored;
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

/// Adds up, in index order, the errors of `count` runs of `length`, whose elements are `step` apart.
template <Index kRunStep, class T>
HWY_NOINLINE void add_run_errors(const T* x, Index step, Index length, Index count, const Scheme& scheme,
                                 const float* multipliers, const u32* stored, const float* globals,
                                 float* HWY_RESTRICT totals) {
  const numerics::Nvfp4Rule rule = scheme.two_level_rule();
  const bool squared = scheme.four_over_six == FourOverSix::kMse;
  std::fill_n(totals, count, 0.0F);
  for (Index i = 0; i < length; ++i) {
    NYBBLE_INDEPENDENT_ITERATIONS
    for (Index run = 0; run < count; ++run) {
      const float error =
          rule.error(element(x, run * kRunStep + i * step), {multipliers[run], stored[run]}, globals[run]);
      totals[run] += error * (squared ? error : 1.0F);
    }
  }
}

/// The total error of each block of the tile under one candidate's scales.
template <class T>
void block_errors(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid, const float* multipliers, const u32* stored,
                  const float* globals, float* row_totals, float* out) {
  constexpr Index kSide = 16;
  if (q.row_shift == 0 && tile.stride == tile.width) {  // the runs of all rows lie end to end
    add_run_errors<kSide>(tile.data, 1, kSide, grid.count(), q.scheme, multipliers, stored, globals, out);
    return;
  }
  for (Index band = 0; band < grid.rows; ++band) {
    const Index first = band * grid.cols;
    const Index top = band << q.row_shift;
    const Index rows = std::min(Index{1} << q.row_shift, tile.region.rows - top);
    if (q.col_shift == 0) {
      add_run_errors<1>(tile.row(top), tile.stride, rows, grid.cols, q.scheme, multipliers + first, stored + first,
                        globals + first, out + first);
      continue;
    }
    for (Index row = 0; row < rows; ++row) {
      add_run_errors<kSide>(tile.row(top + row), 1, kSide, grid.cols, q.scheme, multipliers + first, stored + first,
                            globals + first, row_totals + row * grid.cols);
    }
    // Rows are added as a tree, in Transformer Engine's order.
    for (Index span = kSide / 2, present = rows; span >= 1; present = std::min(present, span), span /= 2) {
      for (Index i = 0; i < (present - span) * grid.cols; ++i) {
        row_totals[i] += row_totals[i + span * grid.cols];
      }
    }
    std::copy_n(row_totals, grid.cols, out + first);
  }
}

template <class T>
HWY_NOINLINE void apply_four_over_six(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid,
                                      const TileWorkspace& workspace) {
  const numerics::Nvfp4Rule rule = q.scheme.two_level_rule();
  const Index count = grid.count();
  const Index room = round_up(count, kLanes);
  float* const multipliers[] = {workspace.multipliers, workspace.errors};
  u32* const stored[] = {workspace.stored, pointer_cast<u32>(workspace.errors + room)};
  float* const totals[] = {workspace.errors + 2 * room, workspace.errors + 3 * room};
  for (int candidate = 0; candidate < 2; ++candidate) {
    apply_rule(count, multipliers[candidate], stored[candidate],
               [rule, amax = workspace.amax, globals = workspace.globals, stretch = candidate == 0 ? 1.0F : 1.5F](
                   Index i) HWY_ATTR { return rule.candidate(amax[i], globals[i], stretch); });
    block_errors(tile, q, grid, multipliers[candidate], stored[candidate], workspace.globals,
                 workspace.errors + 4 * room, totals[candidate]);
  }
  apply_rule(count, multipliers[0], stored[0], [&](Index i) HWY_ATTR {
    const bool second = totals[1][i] < totals[0][i];
    return numerics::BlockScale{second ? multipliers[1][i] : multipliers[0][i], second ? stored[1][i] : stored[0][i]};
  });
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
