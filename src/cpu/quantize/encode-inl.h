// Scales a tile and casts it to codes.
#if defined(NYBBLE_ENCODE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_ENCODE_INL_H
#undef NYBBLE_ENCODE_INL_H
#else
#define NYBBLE_ENCODE_INL_H
#endif

#include "cpu/quantize/nibbles-inl.h"
#include "cpu/quantize/random-inl.h"
#include "cpu/quantize/rounders-inl.h"
#include "cpu/quantize/scales-inl.h"
#include "cpu/quantize/streamer-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// `made` comes from the caller so that its constants stay in registers, where GCC would build them for each row.
template <class Rounder, class T>
HWY_NOINLINE void encode_rows(const Rounder& made, const Tile<T>& source, const QuantizeTarget& target, Grid grid,
                              const TileWorkspace& workspace) {
  using Row = ScaledRow<T, typename Rounder::Factors>;
  using Tag = hn::DFromV<std::invoke_result_t<Rounder, Row, Index>>;
  constexpr Index kChunkBytes = hn::MaxLanes(Tag());

  // Copies, which no store of a byte can change.
  const Rounder rounder = made;
  const Tile<T> tile = source;
  const typename Rounder::Factors factors(workspace, target.q.col_shift);
  const auto [row_shift, pitch, staged] = std::tuple(target.q.row_shift, target.q.row_bytes, target.bypass_cache);
  const Index whole = tile.region.cols - tile.region.cols % kChunk;
  const Index row_bytes = ceil_div(tile.region.cols * kChunkBytes, kChunk);
  const Index last_bytes = row_bytes - whole / kChunk * kChunkBytes;
  const bool ends_mid_byte = kChunkBytes != kChunk && tile.region.cols % 2 != 0;
  const auto last_mask =
      hn::IfThenElse(hn::FirstN(Tag(), last_bytes - ends_mid_byte), hn::Set(Tag(), 0xFF), hn::Set(Tag(), 0xF));

  RandomRows random(target, tile.region, workspace);
  u8* const first = target.q.codes_at(tile.region.row, tile.region.col);
  u8* to = staged ? workspace.codes : first;
  Streamer streamer;
  streamer.start(to, first);
  for (Index index = 0; index < tile.region.rows; ++index) {
    const Row row{tile.row(index), factors.from((index >> row_shift) * grid.cols),
                  Rounder::kStochastic ? random.row(index) : nullptr};
    const std::byte* ahead = tile.next.at(index, 0);
    for (Index col = 0; col < whole; col += kChunk, to += kChunkBytes, ahead += tile.next.chunk_bytes) {
      Prefetch::fetch<T>(ahead);
      hn::StoreU(rounder(row, col), Tag(), to);
      if (staged) {
        streamer.follow(to);
      }
    }
    if (last_bytes != 0) {
      Prefetch::fetch<T>(ahead);
      store_up_to(hn::And(rounder(row, whole), last_mask), Tag(), to, staged ? kChunkBytes : last_bytes);
      to += last_bytes;
    }
    if (!staged) {
      to += pitch - row_bytes;
    } else if (row_bytes != pitch || index + 1 == tile.region.rows) {
      streamer.finish(to);
      streamer.start(to, first + (index + 1) * pitch);
    }
  }
}

template <class Rounder, class T>
void encode_with(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  encode_rows(Rounder(numerics::spec(target.q.scheme.format)), tile, target, grid, workspace);
}

/// Returns false, having written nothing, unless `Rounder` can take the tile's scales as thresholds.
template <class Rounder, class T>
bool encode_by_thresholds(const Tile<T>& tile, const QuantizeTarget& target, Grid grid,
                          const TileWorkspace& workspace) {
  if constexpr (Rounder::kAvailable && sizeof(T) == 2) {
    const Scheme& scheme = target.q.scheme;
    const bool powers_of_two = scheme.rule == ScaleRule::kPow2 || scheme.scale_format == Format::kE8M0;
    if (powers_of_two &&
        Rounder::Factors::arrange(Rounder::threshold(numerics::spec(scheme.format)), grid.count(), workspace)) {
      encode_with<Rounder>(tile, target, grid, workspace);
      return true;
    }
  }
  return false;
}

template <Scales kKind, class T>
void encode_by_kind(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  constexpr bool kPerColumn = kKind == Scales::kEach;
  const bool stochastic = target.q.scheme.rounding == Rounding::kStochastic;
  const bool packed = target.q.is_packed();
  const auto by_thresholds = packed ? encode_by_thresholds<NibbleRounder<Thresholds<kPerColumn>>, T>
                                    : encode_by_thresholds<ShiftRounder<kPerColumn>, T>;
  if (kKind != Scales::kTwo && !stochastic && by_thresholds(tile, target, grid, workspace)) {
    return;
  }
  Multipliers<kKind>::arrange(workspace.multipliers, grid.count());
  const auto to_nibbles =
      stochastic ? encode_with<StochasticNibbleRounder<kKind>, T> : encode_with<NibbleRounder<Multipliers<kKind>>, T>;
  const auto to_bytes =
      stochastic ? encode_with<FloatRounder<kKind, true>, T> : encode_with<FloatRounder<kKind, false>, T>;
  (packed ? to_nibbles : to_bytes)(tile, target, grid, workspace);
}

/// May reorder `workspace.multipliers`.
template <class T>
void encode_tile(const Tile<T>& tile, const QuantizeTarget& target, Grid grid, const TileWorkspace& workspace) {
  constexpr Scales kShortBlocks = kLanes == 16 ? Scales::kTwo : Scales::kOne;
  if (target.q.col_shift == 0) {
    encode_by_kind<Scales::kEach>(tile, target, grid, workspace);
  } else if (target.q.col_shift == 4) {
    encode_by_kind<kShortBlocks>(tile, target, grid, workspace);
  } else {
    encode_by_kind<Scales::kOne>(tile, target, grid, workspace);
  }
}

/// Replaces each byte code of the tile by `recode(x, multiplier, code)`, for the rare cases that are not the usual
/// cast.
template <class T, class Recode>
HWY_NOINLINE void recode_tile(const Tile<T>& tile, const QuantizedMatrix& q, Grid grid, const float* multipliers,
                              Recode recode) {
  const Index cols = tile.region.cols;
  const Index run = std::min(Index{1} << q.col_shift, cols);
  for (Index row = 0; row < tile.region.rows; ++row) {
    const T* x = tile.row(row);
    const float* of_row = multipliers + (row >> q.row_shift) * grid.cols;
    u8* HWY_RESTRICT out = q.codes_at(tile.region.row + row, tile.region.col);
    for (Index start = 0; start < cols; start += run) {
      const float multiplier = of_row[start >> q.col_shift];
      for (Index col = start; col < std::min(start + run, cols); ++col) {
        out[col] = static_cast<u8>(recode(element(x, col), multiplier, out[col]));
      }
    }
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
