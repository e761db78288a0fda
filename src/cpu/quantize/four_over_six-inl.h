// Chooses between two NVFP4 scales for each block of a tile. A block takes a lane, so that its errors add up in order.
#if defined(NYBBLE_FOUR_OVER_SIX_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_FOUR_OVER_SIX_INL_H
#undef NYBBLE_FOUR_OVER_SIX_INL_H
#else
#define NYBBLE_FOUR_OVER_SIX_INL_H
#endif

#include "cpu/quantize/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// The two candidates of `kLanes` blocks, and their total errors: the vector form of `Nvfp4Rule::error`.
class Candidates {
 public:
  static constexpr Index kSide = 16;

  struct Totals {
    F32s of[2];
  };

  /// The blocks of a tile under one candidate.
  struct Table {
    float* multipliers;
    u32* stored;
    float* scales;
  };

  /// Takes the blocks from `first` on.
  HWY_INLINE Candidates(const std::array<Table, 2>& tables, const float* globals, Index first, float range,
                        bool squared)
      : multipliers_{hn::LoadU(kF32, tables[0].multipliers + first), hn::LoadU(kF32, tables[1].multipliers + first)},
        scales_{hn::LoadU(kF32, tables[0].scales + first), hn::LoadU(kF32, tables[1].scales + first)},
        stored_{hn::LoadU(kU32, tables[0].stored + first), hn::LoadU(kU32, tables[1].stored + first)},
        global_(hn::LoadU(kF32, globals + first)),
        range_(hn::Set(kF32, range)),
        squared_(squared) {}

  /// Of `rows` elements of blocks that run down neighbouring columns.
  template <class T>
  [[nodiscard]] HWY_INLINE Totals down(const T* x, Index stride, Index rows) const {
    Totals totals = none();
    for (Index row = 0; row < rows; ++row) {
      add(load_floats(x + row * stride), totals);
    }
    return totals;
  }

  /// Of `count` neighbouring runs along a row.
  template <class T>
  [[nodiscard]] HWY_INLINE Totals along(const T* x, Index count) const {
    Totals totals = none();
    for (Index start = 0; start < kSide; start += kLanes) {
      U32s square[kLanes];
#pragma GCC unroll 16
      for (Index lane = 0; lane < kLanes; ++lane) {
        square[lane] = hn::BitCast(kU32, load_floats(x + std::min(lane, count - 1) * kSide + start));
      }
      transpose_square(square);
      for (const U32s values : square) {
        add(hn::BitCast(kF32, values), totals);
      }
    }
    return totals;
  }

  /// The same over `rows` rows, which are added as a tree, in Transformer Engine's order.
  template <class T>
  [[nodiscard]] HWY_INLINE Totals over(const T* x, Index stride, Index rows, Index count) const {
    Totals totals[kSide];
    for (Index row = 0; row < rows; ++row) {
      totals[row] = along(x + row * stride, count);
    }
    for (Index span = kSide / 2; span >= 1 && rows > 1; rows = std::min(rows, span), span /= 2) {
      for (Index row = span; row < rows; ++row) {
        totals[row - span] = {
            {totals[row - span].of[0] + totals[row].of[0], totals[row - span].of[1] + totals[row].of[1]}};
      }
    }
    return totals[0];
  }

  HWY_INLINE void choose(const Totals& totals, float* multipliers, u32* stored) const {
    const auto second = hn::Lt(totals.of[1], totals.of[0]);
    hn::StoreU(hn::IfThenElse(second, multipliers_[1], multipliers_[0]), kF32, multipliers);
    hn::StoreU(hn::IfThenElse(hn::RebindMask(kU32, second), stored_[1], stored_[0]), kU32, stored);
  }

 private:
  static HWY_INLINE Totals none() { return {{hn::Zero(kF32), hn::Zero(kF32)}}; }

  HWY_INLINE void add(F32s x, Totals& totals) const {
    constexpr numerics::FormatSpec kElement = numerics::spec(Format::kE2M1);
    const F32s to_last_place = hn::Set(kF32, numerics::power_of_two(23 - kElement.mantissa_bits));
    const F32s magnitude = hn::Abs(x);
    for (int i = 0; i < 2; ++i) {
      const U32s scaled =
          hn::Min(hn::BitCast(kU32, magnitude * multipliers_[i]), hn::Set(kU32, numerics::to_bits(kElement.max)));
      const F32s binade = hn::BitCast(kF32, hn::Max(hn::And(scaled, hn::Set(kU32, numerics::kInfBits)),
                                                    hn::Set(kU32, kElement.min_exponent_field() << 23)));
      const F32s value =
          hn::NegMulAdd(binade, to_last_place, hn::MulAdd(binade, to_last_place, hn::BitCast(kF32, scaled)));
      const F32s error = value * scales_[i] * global_ / range_ - magnitude;
      totals.of[i] = totals.of[i] + (squared_ ? error * error : hn::Abs(error));
    }
  }

  F32s multipliers_[2];
  F32s scales_[2];
  U32s stored_[2];
  F32s global_;
  F32s range_;
  bool squared_;
};

/// Takes amaxes and global scales from `workspace`, and fills its `multipliers` and `stored`.
template <class T>
HWY_NOINLINE void apply_four_over_six(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid,
                                      const TileWorkspace& workspace) {
  const numerics::Nvfp4Rule rule = q.scheme.two_level_rule();
  const Index room = round_up(grid.count(), kLanes) + kLanes;
  const auto table = [&](float stretch, float* memory) HWY_ATTR {
    const Candidates::Table result{memory, pointer_cast<u32>(memory + room), memory + 2 * room};
    const auto apply = [&, amax = workspace.amax](auto global_of) HWY_ATTR {
      apply_rule(grid.count(), result.multipliers, result.stored,
                 [=](Index i) HWY_ATTR { return rule.candidate(amax[i], global_of(i), stretch); });
    };
    q.one_global ? apply([global = *q.globals](Index) { return global; })  // which spares two divisions a block
                 : apply([globals = workspace.globals](Index i) { return globals[i]; });
    std::transform(result.stored, result.stored + room - kLanes, result.scales,
                   [format = rule.scale](u32 code) HWY_ATTR { return numerics::decode_finite(format, code); });
    return result;
  };
  const std::array tables{table(1, workspace.candidates), table(1.5F, workspace.candidates + 3 * room)};
  const bool squared = q.scheme.four_over_six == FourOverSix::kMse;
  if (q.row_shift == 0 && tile.stride == tile.width) {  // the runs of all rows lie end to end
    grid = {1, grid.count()};
  }
  for (Index band = 0; band < grid.rows; ++band) {
    const Index top = band << q.row_shift;
    const Index rows = std::min(Index{1} << q.row_shift, tile.region.rows - top);
    for (Index block = 0; block < grid.cols; block += kLanes) {
      const Index first = band * grid.cols + block;
      const Candidates candidates(tables, workspace.globals, first, rule.range(), squared);
      const T* x = tile.row(top) + (block << q.col_shift);
      candidates.choose(q.col_shift == 0 ? candidates.down(x, tile.stride, rows)
                                         : candidates.over(x, tile.stride, rows, grid.cols - block),
                        workspace.multipliers + first, workspace.stored + first);
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
