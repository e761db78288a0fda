#include "cpu/quantize/producer.h"

#include "cpu/parallel.h"
#include "cpu/quantize/tile_quantizer.h"
#include "cpu/row_sums.h"

namespace nybble::cpu {
namespace {

constexpr double kQuantizerCycles = 0.3;  // for each element
constexpr Index kTileElements = 16384;

/// Tiles in runs that one thread must take in order: down a band of the row sums, or along whole rows.
class Tasks {
 public:
  Tasks(const Tiling& tiling, bool whole_bands, bool whole_rows) : tiles_(tiling), tasks_(tiling) {
    tasks_.rows = whole_bands ? round_up(tiling.rows, RowSums::kBandRows) : tiling.rows;
    tasks_.cols = whole_rows ? tiling.whole.cols : tiling.cols;
    tasks_.across = whole_rows ? 1 : tiling.across;
  }

  [[nodiscard]] Index count() const { return tasks_.count(); }

  /// Calls `body(tile, next)` for each tile of a task.
  template <class Body>
  void for_each_tile(Index index, const Body& body) const {
    const Region task = tasks_.region(index);
    Region tile = tile_in(task, task.row, task.col);
    while (true) {
      const bool ends_row = tile.col + tile.cols == task.col + task.cols;
      if (ends_row && tile.row + tile.rows == task.row + task.rows) {
        break;
      }
      const Region next =
          ends_row ? tile_in(task, tile.row + tile.rows, task.col) : tile_in(task, tile.row, tile.col + tile.cols);
      body(tile, next);
      tile = next;
    }
    const Region following = tasks_.region(std::min(index + 1, count() - 1));
    body(tile, tile_in(following, following.row, following.col));
  }

 private:
  [[nodiscard]] Region tile_in(Region task, Index row, Index col) const {
    Region tile = tiles_.region_at(row, col);
    tile.rows = std::min(tile.rows, task.row + task.rows - row);
    return tile;
  }

  Tiling tiles_;
  Tiling tasks_;
};

/// The one or two passes that fill a destination. The second casts, if the first could only measure.
class Production {
 public:
  /// With no producer, the values are in memory already.
  Production(const Context& ctx, const Producer* producer, const Destination& destination)
      : ctx_(ctx),
        producer_(producer),
        traits_(producer != nullptr ? producer->traits() : Producer::Traits{}),
        to_(destination) {
    if (const CopiesToFill copies = to_.copies(); !copies.empty()) {
      quantizer_.emplace(ctx, copies, to_.options, traits_.twin_halves ? TileWidth::kWide : TileWidth::kWholeRows);
      needs_ = quantizer_->needs();
    }
    if (to_.outputs.row_sum) {
      sums_.emplace(ctx, to_.rows, to_.cols);
    }
    if (traits_.twin_halves && to_.cols / 2 % needs_.cols == 0) {
      halves_ = 2;
    } else if (traits_.twin_halves) {
      needs_.whole_rows = true;  // because the right half starts inside a block
    }
    if (traits_.least_rows * to_.cols > kTileElements) {
      needs_.rows = std::max(needs_.rows, traits_.least_rows);
    }
  }

  [[nodiscard]] bool needs_measuring() const { return quantizer_ && quantizer_->needs_measuring(); }

  /// Tiles go to `stored`, or else to scratch.
  void run(const std::optional<Matrix>& stored) const {
    pass(stored, true);
    if (sums_ && to_.outputs.row_sum) {
      sums_->finish(*to_.outputs.row_sum);
    }
    if (quantizer_ && quantizer_->needs_measuring()) {
      quantizer_->finish_measuring();
      stored ? quantizer_->cast_all(*stored) : pass(stored, false);
    }
  }

 private:
  void pass(const std::optional<Matrix>& stored, bool first) const {
    const Tiling tiling({.rows = to_.rows, .cols = to_.cols / halves_}, needs_, kTileElements / halves_);
    const Tasks tasks(tiling, first && sums_, traits_.reads_whole_rows);
    // The spare row lets the quantizer read on past a ragged edge.
    const Index tile_bytes = stored ? 0 : (tiling.rows + 1) * tiling.cols * size_of(to_.dtype);
    const Index workspace_bytes = quantizer_ ? quantizer_->workspace_bytes(tiling.rows, tiling.cols) : 0;
    const double cycles = traits_.cycles_per_element + (quantizer_ ? kQuantizerCycles : 0);
    const auto threads = static_cast<int>(
        std::min<Index>(threads_for(ctx_, cycles * static_cast<double>(to_.rows * to_.cols)), tasks.count()));
    const Scratch scratch(ctx_, threads, halves_ * tile_bytes + workspace_bytes);

    parallel_for(threads, tasks.count(), [&](Index task, int thread) {
      tasks.for_each_tile(task, [&](Region region, Region next) {
        const auto place = [&](Index half) {
          return stored ? corner_of(*stored, in_half(region, half))
                        : Matrix{scratch.of(thread) + half * tile_bytes, to_.dtype, region.rows + 1, region.cols,
                                 tiling.cols};
        };
        const Lookahead ahead = producer_ != nullptr ? fill(region, {place(0), place(halves_ - 1)}, next, first)
                                                     : lookahead_at(*stored, next);  // NOLINT(*-optional-access)
        for (Index half = 0; half < halves_; ++half) {
          hand_on({place(half), in_half(region, half), in_half(next, half), ahead}, first,
                  scratch.of(thread) + halves_ * tile_bytes);
        }
      });
    });
  }

  /// Returns what the quantizer should prefetch.
  [[nodiscard]] Lookahead fill(Region region, Producer::Tiles tiles, Region next, bool first) const {
    if (first && region.col == 0) {
      producer_->start_rows(region.row, region.rows);
    }
    if (traits_.twin_halves && halves_ == 1) {
      region.cols /= 2;
      tiles.right = corner_of(tiles.left, {.col = region.cols});
    }
    producer_->fill(region, tiles, next);
    return first && needs_measuring() ? Lookahead{} : producer_->lookahead(region);  // too short a step to hide it
  }

  [[nodiscard]] Region in_half(Region region, Index half) const {
    region.col += half * (to_.cols / 2);
    return region;
  }

  void hand_on(const SourceTile& tile, bool first, std::byte* workspace) const {
    if (first && sums_) {
      sums_->add(tile.values, tile.region);
    }
    if (quantizer_) {
      first&& needs_measuring() ? quantizer_ -> measure(tile, workspace) : quantizer_->cast(tile, workspace);
    }
  }

  const Context& ctx_;
  const Producer* producer_;
  Producer::Traits traits_;
  const Destination& to_;
  Index halves_ = 1;  // of the matrix, each of which gives the quantizer tiles of its own
  TileNeeds needs_;
  std::optional<TileQuantizer> quantizer_;
  std::optional<RowSums> sums_;
};

}  // namespace

void produce(const Context& ctx, const Producer& producer, const Destination& destination) {
  const Production production(ctx, &producer, destination);
  std::optional<Tensor> plain = destination.outputs.plain;
  if (!plain && production.needs_measuring() && !producer.traits().cheap) {
    plain = ctx.empty({destination.rows, destination.cols}, destination.dtype);
  }
  production.run(plain ? std::optional(matrix_of(*plain)) : std::nullopt);
}

void consume(const Context& ctx, const Matrix& values, const Destination& destination) {
  Production(ctx, nullptr, destination).run(values);
}

}  // namespace nybble::cpu
