// Cuts a matrix into tiles and runs the quantizer's passes over them: amaxes that span tiles, then scales and codes.
#include <array>
#include <cstring>

#include "core/backend.h"
#include "cpu/parallel.h"
#include "cpu/quantize/job.h"
#include "nybble/numerics/hadamard.h"

namespace nybble::cpu {
namespace {

constexpr Index kSmallTile = 12288;           // elements that stay in L1 from the amax to the cast
constexpr Index kLongestWholeRow = 65536;     // elements that stay in L2
constexpr Index kLargerThanCache = 12 << 20;  // elements, with their codes
constexpr double kCyclesPerElement = 0.3;

/// What the schemes ask of a tile.
struct TileNeeds {
  Index rows = 1;  ///< a tile starts on a multiple of these
  Index cols = kTileAlignment;
  Index padded_rows = 1;
  bool whole_rows = false;
  bool zero_padding = false;
};

class Tiling {
 public:
  Tiling(const Matrix& x, TileNeeds needs) : x_(x), needs_(needs) {
    // A column-major source is read a cache line or two from each column.
    const Index least_rows = std::max<Index>(needs.rows, x.col_stride != 1 && x.row_stride == 1 ? 64 : 1);
    // Taller tiles stay wide enough for each row to be a long read.
    const Index widest = least_rows == 1 ? kSmallTile : (x.col_stride == 1 ? 1024 : 256);
    cols_ = round_up(ceil_div(x.cols, needs.whole_rows ? 1 : ceil_div(x.cols, widest)), needs.cols);
    rows_ = ceil_div(kSmallTile, cols_ * least_rows) * least_rows;
    rows_ = std::min(rows_, round_up(x.rows, needs.padded_rows));
    across_ = ceil_div(x.cols, cols_);
    count_ = across_ * ceil_div(x.rows, rows_);
  }

  template <class Body>
  void run(const Context& ctx, const Body& body) const {
    const int threads = threads_for(ctx, kCyclesPerElement * static_cast<double>(x_.rows * x_.cols));
    const Scratch scratch(ctx, threads, TileWorkspace(nullptr, rows_, cols_).bytes);
    parallel_for(threads, count_, [&](Index index, int thread) {
      const Region region = region_of(index);
      const Region next = region_of(std::min(index + 1, count_ - 1));
      body(TileJob{x_, region, round_up(region.cols, needs_.cols), round_up(region.rows, needs_.padded_rows), next,
                   scratch.of(thread), needs_.zero_padding});
    });
  }

 private:
  [[nodiscard]] Region region_of(Index index) const {
    const Index row = index / across_ * rows_;
    const Index col = index % across_ * cols_;
    return {row, col, std::min(rows_, x_.rows - row), std::min(cols_, x_.cols - col)};
  }

  Matrix x_;
  TileNeeds needs_;
  Index rows_;
  Index cols_;
  Index across_;
  Index count_;
};

/// A contiguous matrix as one long row, for work that does not care where rows end. Short rows would waste lanes.
Matrix flattened(const Matrix& x) {
  return x.col_stride == 1 && x.row_stride == x.cols ? Matrix{x.data, x.dtype, 1, x.rows * x.cols, x.rows * x.cols, 1}
                                                     : x;
}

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

/// One call of the quantizer: one or two outputs of one input, which may be a stack of matrices.
class Quantization {
 public:
  Quantization(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
               const QuantizeOptions& options)
      : ctx_(ctx), x_(matrix_of(x)), outputs_(outputs), options_(options) {
    for (const QuantizedTensor* q : outputs) {
      add_needs(needs_, *q);
      parts_ = std::max(parts_, part_count(*q));
    }
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      plan_amax(*outputs[i], amaxes_[i], amax_storage_[i]);
    }
  }

  void run() const {
    if (amaxes_[0].out != nullptr || amaxes_[1].out != nullptr) {
      for (Index part = 0; part < parts_; ++part) {
        measure(part);
      }
    }
    for (const QuantizedTensor* q : outputs_) {
      finish_global(*q);
    }
    for (Index part = 0; part < parts_; ++part) {
      cast(part);
    }
  }

 private:
  void plan_amax(const QuantizedTensor& q, WideAmax& amax, Tensor& storage) {
    const Block block = q.scheme.block;
    if (options_.delayed || (!q.global && block.along != Block::kWhole)) {
      return;
    }
    if (block == Block::row() && q.axis == Axis::kRow && needs_.rows == 1 && x_.col_stride == 1 &&
        x_.cols <= kLongestWholeRow) {
      needs_.whole_rows = true;  // the amax of a row then needs no pass of its own
      return;
    }
    storage = q.global ? q.global->values : ctx_.empty(q.scales.shape, DType::kFloat32);
    std::memset(storage.data, 0, storage.nbytes());
    amax = {storage.as<float>(), q.axis, block == Block::row() || q.scheme.global_scope == GlobalScope::kRow,
            q.scheme.hadamard};
  }

  [[nodiscard]] Matrix matrix(Index part) const { return x_.slice(part * (x_.rows / parts_), x_.rows / parts_); }

  [[nodiscard]] WideAmax amax_of(std::size_t output, Index part) const {
    WideAmax amax = amaxes_[output];
    if (amax.per_line) {
      amax.out += part * (amax.axis == Axis::kRow ? x_.rows / parts_ : x_.cols);
    }
    return amax;
  }

  void measure(Index part) const {
    std::array<WideAmax, 2> requests;
    std::size_t count = 0;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      if (amaxes_[i].out != nullptr) {
        requests[count++] = amax_of(i, part);
      }
    }
    // A plain amax of the tensor reads fastest in long rows, whatever shape the blocks have.
    const bool plain = std::ranges::none_of(requests, [](const WideAmax& r) { return r.per_line || r.hadamard; });
    MeasureTile* kernel = measure_tile_kernel();
    (plain ? Tiling(flattened(matrix(part)), {}) : Tiling(matrix(part), needs_)).run(ctx_, [&](const TileJob& job) {
      kernel(job, std::span(requests).first(count));
    });
  }

  static void finish_global(const QuantizedTensor& q) {
    if (!q.global) {
      return;
    }
    const DefaultFloatMode mode;
    const numerics::Nvfp4Rule rule = q.scheme.two_level_rule();
    for (float& value : std::span(q.global->values.as<float>(), q.global->values.count())) {
      value = numerics::stored_global(rule, value, q.global->form);
    }
  }

  void cast(Index part) const {
    std::array<QuantizeTarget, 2> targets;
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      QuantizeTarget& target = targets[i];
      target = {.q = matrix_of(*outputs_[i], part, parts_), .amax = amax_of(i, part), .seed = options_.seed};
      target.bypass_cache = x_.rows * x_.cols >= kLargerThanCache;
      target.first_row = part * target.q.rows;
      target.largest_multiplier = largest_multiplier(target.q.scheme, x_.dtype);
      target.seed += options_.seed_offset ? *options_.seed_offset->as<std::uint64_t>() : 0;
      if (options_.delayed) {
        target.delayed_multiplier = options_.delayed->multiplier.as<float>();
        target.delayed_amax = options_.delayed->amax ? options_.delayed->amax->as<float>() : nullptr;
      }
    }
    Matrix x = matrix(part);
    if (QuantizedMatrix& q = targets[0].q;
        outputs_.size() == 1 && q.scheme.block == Block::tensor() && q.scheme.is_symmetric() && !q.is_packed()) {
      x = flattened(x);
      q.rows = x.rows;
      q.cols = q.row_bytes = x.cols;
    }
    QuantizeTile* kernel = quantize_tile_kernel();
    Tiling(x, needs_).run(ctx_, [&](const TileJob& job) { kernel(job, std::span(targets).first(outputs_.size())); });
  }

  const Context& ctx_;
  Matrix x_;
  std::span<const QuantizedTensor* const> outputs_;
  const QuantizeOptions& options_;
  TileNeeds needs_;
  Index parts_ = 1;
  std::array<WideAmax, 2> amaxes_;
  std::array<Tensor, 2> amax_storage_;
};

}  // namespace

void amax(const Context& ctx, const TensorView& x, const TensorView& out) {
  const WideAmax request{.out = out.as<float>()};
  *request.out = 0;
  if (x.count() != 0) {
    MeasureTile* kernel = measure_tile_kernel();
    Tiling(flattened(matrix_of(x)), {}).run(ctx, [&](const TileJob& job) { kernel(job, {&request, 1}); });
  }
}

void quantize(const Context& ctx, const TensorView& x, std::span<const QuantizedTensor* const> outputs,
              const QuantizeOptions& options) {
  if (x.count() != 0) {
    Quantization(ctx, x, outputs, options).run();
    return;
  }
  for (const QuantizedTensor* q : outputs) {
    const Tensor buffer = q->buffer();
    std::memset(buffer.data, 0, buffer.nbytes());
  }
}

}  // namespace nybble::cpu
