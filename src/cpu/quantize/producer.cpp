#include "cpu/quantize/producer.h"

#include "cpu/parallel.h"
#include "cpu/quantize/tile_quantizer.h"
#include "cpu/row_sums.h"

namespace nybble::cpu {
namespace {

constexpr double kQuantizerCycles = 0.3;  // for each element
constexpr Index kTileElements = 8192;

/// What one pass does with each tile.
struct Steps {
  const Matrix* stored = nullptr;  ///< the whole matrix, or null to keep tiles in scratch
  bool first = true;               ///< whether the producer has yet to see the rows
  bool fill = true;                ///< or else `stored` holds the values already
  const RowSums* sums = nullptr;
  const TileQuantizer* quantizer = nullptr;
  bool measuring = false;
};

/// One pass over the matrix. A task is a run of tiles that must follow one another on one thread: down a band of the
/// row sums, and along the rows if the producer reads them whole.
class Pass {
 public:
  Pass(const Context& ctx, const Producer& producer, const Destination& to, const Steps& steps)
      : producer_(producer),
        steps_(steps),
        dtype_(to.dtype),
        halves_(producer.traits().twin_halves ? 2 : 1),
        tiling_({.rows = to.rows, .cols = to.cols / halves_}, needs_of(steps), kTileElements / halves_),
        task_rows_(tiling_.rows),
        task_cols_(producer.traits().reads_whole_rows && steps.first ? tiling_.whole.cols : tiling_.cols),
        tile_stride_(tiling_.cols),
        tile_bytes_(steps.stored != nullptr ? 0 : (tiling_.rows + 1) * tile_stride_ * size_of(dtype_)),
        threads_(threads_for(
            ctx, (producer.traits().cycles_per_element + (steps.quantizer != nullptr ? kQuantizerCycles : 0)) *
                     static_cast<double>(to.rows * to.cols))),
        scratch_(ctx, threads_,
                 halves_ * tile_bytes_ +
                     (steps.quantizer != nullptr ? steps.quantizer->workspace_bytes(tiling_.rows, tiling_.cols) : 0)) {
    if (steps.sums != nullptr) {
      task_rows_ = round_up(task_rows_, RowSums::kBandRows);
    }
  }

  void run() const {
    const Index across = ceil_div(tiling_.whole.cols, task_cols_);
    const Index count = across * ceil_div(tiling_.whole.rows, task_rows_);
    const auto task_at = [&](Index index) {
      const Index row = index / across * task_rows_;
      const Index col = index % across * task_cols_;
      return Region{row, col, std::min(task_rows_, tiling_.whole.rows - row),
                    std::min(task_cols_, tiling_.whole.cols - col)};
    };
    parallel_for(threads_, count, [&](Index index, int thread) {
      run_task(task_at(index), task_at(std::min(index + 1, count - 1)), scratch_.of(thread));
    });
  }

 private:
  static TileNeeds needs_of(const Steps& steps) {
    return steps.quantizer != nullptr ? steps.quantizer->needs() : TileNeeds{};
  }

  [[nodiscard]] Region tile_in(Region task, Index row, Index col) const {
    Region region = tiling_.region_at(row, col);
    region.rows = std::min(region.rows, task.row + task.rows - row);
    return region;
  }

  void run_task(Region task, Region next_task, std::byte* scratch) const {
    const Index bottom = task.row + task.rows;
    const Index right = task.col + task.cols;
    for (Region region = tile_in(task, task.row, task.col);;) {
      const bool more_across = region.col + region.cols < right;
      const bool more_down = region.row + region.rows < bottom;
      const Region next = more_across ? tile_in(task, region.row, region.col + region.cols)
                          : more_down ? tile_in(task, region.row + region.rows, task.col)
                                      : tile_in(next_task, next_task.row, next_task.col);
      run_tile(region, next, scratch);
      if (!more_across && !more_down) {
        return;
      }
      region = next;
    }
  }

  [[nodiscard]] Region in_half(Region region, Index half) const {
    region.col += half * tiling_.whole.cols;
    return region;
  }

  [[nodiscard]] Matrix place_of(Region region, Index half, std::byte* scratch) const {
    if (steps_.stored != nullptr) {
      return corner_of(*steps_.stored, in_half(region, half));
    }
    // The spare row lets the quantizer read on past a ragged edge.
    return {scratch + half * tile_bytes_, dtype_, region.rows + 1, region.cols, tile_stride_};
  }

  void run_tile(Region region, Region next, std::byte* scratch) const {
    const Producer::Tiles tiles{place_of(region, 0, scratch), place_of(region, halves_ - 1, scratch)};
    if (steps_.first && region.col == 0) {
      producer_.start_rows(region.row, region.rows);
    }
    if (steps_.fill) {
      producer_.fill(region, tiles, next);
    }
    for (Index half = 0; half < halves_; ++half) {
      const SourceTile tile{half == 0 ? tiles.left : tiles.right, in_half(region, half), in_half(next, half),
                            steps_.fill ? Lookahead{} : lookahead_at(*steps_.stored, in_half(next, half))};
      if (steps_.sums != nullptr) {
        steps_.sums->add(tile.values, tile.region);
      }
      if (steps_.quantizer != nullptr && steps_.measuring) {
        steps_.quantizer->measure(tile, scratch + halves_ * tile_bytes_);
      } else if (steps_.quantizer != nullptr) {
        steps_.quantizer->cast(tile, scratch + halves_ * tile_bytes_);
      }
    }
  }

  const Producer& producer_;
  Steps steps_;
  DType dtype_;
  Index halves_;
  Tiling tiling_;
  Index task_rows_;
  Index task_cols_;
  Index tile_stride_;
  Index tile_bytes_;
  int threads_;
  Scratch scratch_;
};

/// The producer of values that are in memory already.
class Stored final : public Producer {
 public:
  explicit Stored(const Matrix& values) : Producer({.source = values, .copies_source = true}) {}
  void fill(Region /*region*/, const Tiles& /*out*/, Region /*next*/) const override {}
};

}  // namespace

void produce(const Context& ctx, const Producer& producer, const Destination& destination) {
  const Producer::Traits& traits = producer.traits();
  const Outputs& outputs = destination.outputs;
  std::optional<TileQuantizer> quantizer;
  if (const CopiesToFill copies = destination.copies(); !copies.empty()) {
    quantizer.emplace(ctx, copies, destination.options, traits.twin_halves ? TileWidth::kWide : TileWidth::kWholeRows);
  }
  std::optional<RowSums> sums;
  if (outputs.row_sum) {
    sums.emplace(ctx, destination.rows, destination.cols);
  }
  Steps steps{.sums = sums ? &*sums : nullptr,
              .quantizer = quantizer ? &*quantizer : nullptr,
              .measuring = quantizer && quantizer->needs_measuring()};

  // A right half that starts inside a block cannot go on tile by tile.
  const bool misaligned = traits.twin_halves && (quantizer || sums) &&
                          destination.cols / 2 % (quantizer ? quantizer->needs().cols : kTileAlignment) != 0;
  steps.fill = !traits.copies_source || outputs.plain || traits.source.dtype != destination.dtype;
  std::optional<Tensor> storage = outputs.plain;
  if (steps.fill && !storage && (misaligned || (steps.measuring && !traits.cheap))) {
    storage = ctx.empty({destination.rows, destination.cols}, destination.dtype);
  }
  const Matrix stored = storage ? matrix_of(*storage) : traits.source;
  steps.stored = storage || !steps.fill ? &stored : nullptr;

  if (misaligned) {
    Pass(ctx, producer, destination, {.stored = &stored}).run();
    steps.fill = false;
    Pass(ctx, Stored(stored), destination, steps).run();
  } else {
    Pass(ctx, producer, destination, steps).run();
  }
  if (sums && outputs.row_sum) {
    sums->finish(*outputs.row_sum);
  }
  if (quantizer && steps.measuring) {
    quantizer->finish_measuring();
    if (steps.stored != nullptr) {
      quantizer->cast_all(stored);
    } else {
      Pass(ctx, producer, destination, {.first = false, .quantizer = &*quantizer}).run();
    }
  }
}

}  // namespace nybble::cpu
