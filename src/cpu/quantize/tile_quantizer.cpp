// Plans the quantizer's passes, amaxes that span tiles and then scales and codes, and runs them over a matrix.
#include "cpu/quantize/tile_quantizer.h"

#include <cstring>

#include "core/backend.h"
#include "core/fit.h"
#include "cpu/parallel.h"
#include "cpu/pieces.h"
#include "nybble/numerics/hadamard.h"

namespace nybble::cpu {
namespace {

constexpr Index kLongestWholeRow = 65536;     // elements that stay in L2
constexpr Index kLargerThanCache = 12 << 20;  // elements, with their codes
constexpr Index kTileReadOnce = 32768;
constexpr double kCyclesPerElement = 0.3;

TileJob job_of(const SourceTile& tile, const TileNeeds& needs, std::byte* workspace) {
  return {.x = tile.values,
          .region = tile.region,
          .width = round_up(tile.region.cols, needs.cols),
          .height = round_up(tile.region.rows, needs.padded_rows),
          .next = tile.next,
          .lookahead = tile.lookahead.data != nullptr ? tile.lookahead : Lookahead{tile.values.data},
          .workspace = workspace,
          .needs_zero_padding = needs.zero_padding};
}

template <class Body>
void for_each_tile(const Context& ctx, const Matrix& x, const TileNeeds& needs, Index elements, const Body& body) {
  const Tiling tiling(x, needs, elements);
  const Index count = tiling.count();
  const int threads = threads_for(ctx, kCyclesPerElement * static_cast<double>(x.rows * x.cols));
  const Scratch scratch(ctx, threads, TileWorkspace(nullptr, tiling.rows, tiling.cols).bytes);
  parallel_for(threads, count, [&](Index index, int thread) {
    const Region region = tiling.region(index);
    const Region next = tiling.region(std::min(index + 1, count - 1));
    body(job_of({corner_of(x, region), region, next, lookahead_at(x, next)}, needs, scratch.of(thread)));
  });
}

/// The elements of `x`, in the order that is quickest to read.
Matrix in_any_order(const Matrix& x) { return flattened(x.col_stride != 1 && x.row_stride == 1 ? x.transposed() : x); }

void add_needs(TileNeeds& needs, const QuantizedTensor& q) {
  const Block block = q.scheme.block;
  const bool by_rows = q.axis == Axis::kRow;
  needs.rows = std::max<Index>(needs.rows, by_rows ? block.across : block.along);
  needs.cols = std::max<Index>(needs.cols, by_rows ? block.along : block.across);
  needs.zero_padding |= (by_rows && q.scheme.hadamard) || q.scheme.four_over_six != FourOverSix::kOff;
  if (!by_rows && q.scheme.hadamard) {
    needs.padded_rows = numerics::kHadamardRun;
    needs.rows = std::max(needs.rows, needs.padded_rows);
  }
  if (!by_rows && (block == Block::row() || q.scheme.global_scope == GlobalScope::kRow)) {
    needs.rows = std::max<Index>(needs.rows, 64);  // each tile reads or raises one amax a column
  }
}

TileWidth widest_tiles(const Matrix& x) { return x.col_stride == 1 ? TileWidth::kWholeRows : TileWidth::kWide; }

void run_passes(const TileQuantizer& quantizer, const Matrix& x) {
  if (quantizer.needs_measuring()) {
    quantizer.measure_all(x);
    quantizer.finish_measuring();
  }
  quantizer.cast_all(x);
}

}  // namespace

TileQuantizer::TileQuantizer(const Context& ctx, std::span<const QuantizedTensor* const> outputs,
                             const QuantizeOptions& options, TileWidth width)
    : ctx_(ctx), count_(outputs.size()), rows_(outputs[0]->shape.count(1)), cols_(outputs[0]->shape[-1]) {
  std::ranges::copy(outputs, outputs_.begin());
  for (const QuantizedTensor* q : outputs) {
    add_needs(needs_, *q);
    parts_ = std::max(parts_, part_count(*q));
  }
  for (std::size_t i = 0; i < count_; ++i) {
    QuantizeTarget& target = targets_[i];
    target.largest_multiplier = largest_multiplier(outputs[i]->scheme, outputs[i]->dtype);
    target.seed = options.seed + (options.seed_offset ? *options.seed_offset->as<std::uint64_t>() : 0);
    target.bypass_cache = width != TileWidth::kNarrow && rows_ * cols_ >= kLargerThanCache;
    if (options.delayed) {
      target.delayed_multiplier = options.delayed->multiplier.as<float>();
      target.delayed_amax = options.delayed->amax ? options.delayed->amax->as<float>() : nullptr;
    } else if (options.calibrated) {
      take_amax(i, *options.calibrated);
    } else {
      plan_amax(i, width);
    }
  }
  requests_ = requests_of(0);
  targets_ = targets_of(0);
}

void TileQuantizer::plan_amax(std::size_t output, TileWidth width) {
  const QuantizedTensor& q = *outputs_[output];
  const Block block = q.scheme.block;
  if (!q.global && block.along != Block::kWhole) {
    return;
  }
  if (block == Block::row() && q.axis == Axis::kRow && needs_.rows == 1 && width == TileWidth::kWholeRows &&
      cols_ <= kLongestWholeRow) {
    needs_.whole_rows = true;  // the amax of a row then needs no pass of its own
    return;
  }
  std::ranges::fill(reserve_amax(output), 0.0F);
  ++request_count_;
}

void TileQuantizer::take_amax(std::size_t output, const CalibratedScale& calibrated) {
  const QuantizedTensor& q = *outputs_[output];
  const float range = q.global ? q.scheme.two_level_rule().range() : numerics::spec(q.scheme.format).max;
  const float* value = calibrated.values.as<float>();
  const DefaultFloatMode mode;
  for (float& amax : reserve_amax(output)) {
    amax = numerics::calibrated_amax(*value++, calibrated.form, range);
  }
  targets_[output].is_calibrated = true;
}

std::span<float> TileQuantizer::reserve_amax(std::size_t output) {
  const QuantizedTensor& q = *outputs_[output];
  const Block block = q.scheme.block;
  Tensor& storage = amax_storage_[output];
  storage = q.global ? q.global->values : ctx_.empty(q.scales.shape, DType::kFloat32);
  amaxes_[output] = {storage.as<float>(), q.axis, block == Block::row() || q.scheme.global_scope == GlobalScope::kRow,
                     q.scheme.hadamard};
  return {storage.as<float>(), static_cast<std::size_t>(storage.count())};
}

void TileQuantizer::fit_scales(const FitOptions& options) {
  targets_[0].fit = &options;
  if (options.shared_amax != 0) {
    *amaxes_[0].out = options.shared_amax;
  }
}

WideAmax TileQuantizer::amax_of(std::size_t output, Index part) const {
  WideAmax amax = amaxes_[output];
  if (amax.per_line) {
    amax.out += part * (amax.axis == Axis::kRow ? rows_ / parts_ : cols_);
    amax.line_length = round_up(rows_ / parts_, amax.hadamard ? numerics::kHadamardRun : 1);
  }
  return amax;
}

TileQuantizer::Requests TileQuantizer::requests_of(Index part) const {
  Requests requests;
  for (std::size_t i = 0, found = 0; i < count_; ++i) {
    if (amaxes_[i].out != nullptr) {
      requests[found++] = amax_of(i, part);
    }
  }
  return requests;
}

TileQuantizer::Targets TileQuantizer::targets_of(Index part) const {
  Targets targets = targets_;
  for (std::size_t i = 0; i < count_; ++i) {
    targets[i].q = matrix_of(*outputs_[i], part, parts_);
    targets[i].amax = amax_of(i, part);
    targets[i].first_row = part * targets[i].q.rows;
  }
  return targets;
}

Matrix TileQuantizer::part_of(const Matrix& x, Index part) const {
  return x.slice(part * (rows_ / parts_), rows_ / parts_);
}

Index TileQuantizer::workspace_bytes(Index rows, Index cols) const {
  return TileWorkspace(nullptr, round_up(rows, needs_.padded_rows), round_up(cols, needs_.cols)).bytes;
}

void TileQuantizer::measure(const SourceTile& tile, std::byte* workspace) const {
  measure_(job_of(tile, needs_, workspace), std::span(requests_).first(request_count_));
}

void TileQuantizer::cast(const SourceTile& tile, std::byte* workspace) const {
  cast_(job_of(tile, needs_, workspace), std::span(targets_).first(count_));
}

void TileQuantizer::finish_measuring() const {
  for (const QuantizedTensor* q : std::span(outputs_).first(count_)) {
    if (q->global) {
      const DefaultFloatMode mode;
      const numerics::Nvfp4Rule rule = q->scheme.two_level_rule();
      const GlobalForm form = q->global->form;
      for (float& value : std::span(q->global->values.as<float>(), q->global->values.count())) {
        value = numerics::stored_global(rule, value, form);
      }
    }
  }
}

void TileQuantizer::measure_all(const Matrix& x) const {
  // A plain amax of the tensor reads fastest in long rows, whatever shape the blocks have.
  const bool plain = std::ranges::none_of(requests_, [](const WideAmax& r) { return r.per_line || r.hadamard; });
  for (Index part = 0; part < parts_; ++part) {
    const Requests requests = requests_of(part);
    for_each_tile(ctx_, plain ? in_any_order(part_of(x, part)) : part_of(x, part), plain ? TileNeeds{} : needs_,
                  plain ? kTileReadOnce : Tiling::kSmallTile,
                  [&](const TileJob& job) { measure_(job, std::span(requests).first(request_count_)); });
  }
}

void TileQuantizer::cast_all(const Matrix& x) const {
  for (Index part = 0; part < parts_; ++part) {
    Targets targets = part == 0 ? targets_ : targets_of(part);
    Matrix matrix = part_of(x, part);
    if (QuantizedMatrix& q = targets[0].q;
        count_ == 1 && q.scheme.block == Block::tensor() && q.scheme.is_symmetric() && !q.is_packed()) {
      matrix = flattened(matrix);
      q.rows = matrix.rows;
      q.cols = q.row_bytes = matrix.cols;
    }
    for_each_tile(ctx_, matrix, needs_, Tiling::kSmallTile,
                  [&](const TileJob& job) { cast_(job, std::span(targets).first(count_)); });
  }
}

void amax(const Context& ctx, const TensorView& x, const TensorView& out) {
  const WideAmax request{.out = out.as<float>()};
  *request.out = 0;
  if (x.count() != 0) {
    MeasureTile* kernel = measure_tile_kernel();
    for_each_tile(ctx, in_any_order(matrix_of(x)), {}, kTileReadOnce,
                  [&](const TileJob& job) { kernel(job, {&request, 1}); });
  }
}

void quantize(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
              const QuantizeOptions& options) {
  if (x.count() == 0) {
    for (const QuantizedTensor* q : outputs) {
      const Tensor buffer = q->buffer();
      std::memset(buffer.data, 0, buffer.nbytes());
    }
    return;
  }
  const Matrix matrix = matrix_of(x);
  run_passes(TileQuantizer(ctx, outputs, options, widest_tiles(matrix)), matrix);
}

void fit(const Context& ctx, const TensorView& x, const FitOptions& options, const QuantizedTensor& out) {
  const Matrix matrix = matrix_of(x);
  TileQuantizer quantizer(ctx, std::array{&out}, {}, widest_tiles(matrix));
  quantizer.fit_scales(options);
  run_passes(quantizer, matrix);
}

}  // namespace nybble::cpu
