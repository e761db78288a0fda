// The one blocked driver. All threads pack a block of `a`'s rows, to its whole depth. Each task then takes a strip of
// `w`, packs it into its own L2 one panel depth at a time, and streams the packed rows past it.
#include <limits>

#include "core/backend.h"
#include "cpu/gemm/job.h"
#include "cpu/parallel.h"

namespace nybble::cpu {
namespace {

constexpr Index kStripCols = 192;
constexpr Index kMinBlockRows = 256;
constexpr Index kMaxBlockRows = 3072;
constexpr Index kBlockBytes = 24 << 20;  // of packed `a`
constexpr double kCyclesToPack = 0.2;

GemmInput input_of(const Operand& x, Index part, Index parts) {
  GemmInput input{.transposed = x.is_transposed()};
  if (x.quantized() != nullptr) {
    input.q = matrix_of(*x.quantized(), part, parts);
    input.rows = input.transposed ? input.q->cols : input.q->rows;
    input.depth = input.transposed ? input.q->rows : input.q->cols;
  } else {
    input.plain = input.transposed ? matrix_of(x.plain()).transposed() : matrix_of(x.plain());
    input.rows = input.plain.rows;
    input.depth = input.plain.cols;
  }
  return input;
}

/// Run `index` of `runs` nearly equal runs of `count`.
std::pair<Index, Index> share(Index count, Index runs, Index index) {
  return {count * index / runs, count * (index + 1) / runs};
}

class Product {
 public:
  Product(const Context& ctx, const GemmInput& a, const GemmInput& w)
      : ctx_(ctx),
        a_(a),
        w_(w),
        traits_(kernel_traits()),
        plan_(plan_gemm(a_, w_, traits_)),
        layout_(plan_, traits_.lanes),
        depths_(std::max<Index>(ceil_div(a.depth, plan_.panel_depth), 1)),
        w_panels_(ceil_div(w.rows, traits_.lanes)) {
    // A narrow product cannot pay for a trip to memory, so its block stays in cache.
    const Index by_size = std::clamp(w.rows * (kBlockBytes / 1024), kBlockBytes / 16, kBlockBytes) /
                          (depths_ * layout_.bytes) * traits_.lanes;
    const Index blocks = ceil_div(a.rows, std::clamp(by_size, kMinBlockRows, kMaxBlockRows));
    block_panels_ = ceil_div(ceil_div(a.rows, blocks), traits_.lanes);
    const double per_depth = cycles(a.rows, w.rows) + kCyclesToPack * static_cast<double>(a.rows);
    threads_ = threads_for(ctx, per_depth * static_cast<double>(a.depth));
    choose_tasks();
  }

  void run(const std::optional<TensorView>& bias, const Matrix& out) const {
    const Index cols = round_up(w_.rows, 64);
    const Tensor vectors = ctx_.empty({2 * cols + a_.rows}, DType::kFloat32);
    auto* col_factors = vectors.as<float>();
    std::fill_n(col_factors, 2 * cols, 0.0F);
    line_factors(w_, plan_.family, col_factors);
    line_factors(a_, plan_.family, col_factors + 2 * cols);
    if (bias) {
      read_vector_kernel()(matrix_of(*bias), col_factors + cols);
    }
    const Epilogue epilogue{out, col_factors + 2 * cols, col_factors, col_factors + cols};

    const Index lanes = traits_.lanes;
    const Index strip_panels = ceil_div(w_panels_, strips_);
    const Index strip_bytes = strip_panels * layout_.bytes;
    const Index sums = depths_ == 1 ? 0 : ceil_div(block_panels_, row_runs_) * lanes * strip_panels * lanes;
    const Scratch packed_a(ctx_, 1, depths_ * block_panels_ * layout_.bytes);
    const Scratch scratch(ctx_, threads_, strip_bytes + sums * 4);
    for (Index row = 0; row < a_.rows; row += block_panels_ * lanes) {
      const Index rows = std::min(block_panels_ * lanes, a_.rows - row);
      pack_block(row, rows, packed_a.of(0));
      parallel_for(threads_, strips_ * row_runs_, [&](Index task, int thread) {
        const auto [top, bottom] = share(ceil_div(rows, lanes), row_runs_, task / strips_);
        const auto [left, right] = share(w_panels_, strips_, task % strips_);
        const Region region{row + top * lanes, left * lanes, std::min(bottom * lanes, rows) - top * lanes,
                            std::min(right * lanes, w_.rows) - left * lanes};
        multiply_strip(region, packed_a.of(0) + top * layout_.bytes, scratch.of(thread),
                       scratch.of<float>(thread) + strip_bytes / 4, epilogue);
      });
    }
  }

 private:
  /// For one element of depth, with the packing of `cols`.
  [[nodiscard]] double cycles(Index rows, Index cols) const {
    const auto per_cycle = static_cast<double>(2 * traits_.lanes * elements_per_word(plan_.family));
    return static_cast<double>(cols) * (static_cast<double>(rows) / per_cycle + kCyclesToPack);
  }

  /// Cutting the rows too gives more tasks, but each cut packs `w` once more. Takes the grid that ends soonest.
  void choose_tasks() {
    const Index lanes = traits_.lanes;
    const Index fewest_strips = ceil_div(w_panels_ * lanes, kStripCols);
    const Index most_strips = ceil_div(w_panels_, traits_.tile_panels);
    double best = std::numeric_limits<double>::infinity();
    for (Index runs = 1; runs <= std::min<Index>(threads_, block_panels_); ++runs) {
      const Index strips = std::clamp(round_up(fewest_strips * runs, threads_) / runs, fewest_strips, most_strips);
      const double task = cycles(ceil_div(block_panels_, runs) * lanes, w_.rows) / static_cast<double>(strips);
      const double time = task * static_cast<double>(ceil_div(strips * runs, threads_));
      if (time < best) {
        best = time;
        strips_ = strips;
        row_runs_ = runs;
      }
    }
  }

  [[nodiscard]] Index depth_of(Index index) const {
    return std::min(plan_.panel_depth, a_.depth - index * plan_.panel_depth);
  }

  void pack_block(Index row, Index rows, std::byte* panels) const {
    // Consecutive pieces continue each other in memory.
    const Index lines = a_.runs_across_lines() ? kMaxPackLines : traits_.lanes;
    const Index pieces = ceil_div(rows, lines);
    const int threads = std::min(threads_, threads_for(ctx_, kCyclesToPack * static_cast<double>(rows * a_.depth)));
    parallel_for(threads, pieces * depths_, [&](Index index, int) {
      const Index first = (a_.runs_across_lines() ? index % pieces : index / depths_) * lines;
      const Index depth = a_.runs_across_lines() ? index / pieces : index % depths_;
      pack_(a_, Side::kA, {row + first, depth * plan_.panel_depth, std::min(lines, rows - first), depth_of(depth)},
            layout_, panels + (depth * block_panels_ + first / traits_.lanes) * layout_.bytes);
    });
  }

  void multiply_strip(Region region, const std::byte* packed_a, std::byte* packed_w, float* sums,
                      const Epilogue& epilogue) const {
    for (Index depth = 0; depth < depths_ && region.rows > 0; ++depth) {
      pack_(w_, Side::kW, {region.col, depth * plan_.panel_depth, region.cols, depth_of(depth)}, layout_, packed_w);
      multiply_({packed_a + depth * block_panels_ * layout_.bytes, packed_w, region, depth_of(depth), sums, depth == 0,
                 depth + 1 == depths_ ? &epilogue : nullptr},
                layout_);
    }
  }

  const Context& ctx_;
  GemmInput a_;
  GemmInput w_;
  Pack* pack_ = pack_kernel();
  MultiplyBlock* multiply_ = multiply_kernel();
  KernelTraits traits_;
  GemmPlan plan_;
  PanelLayout layout_;
  Index depths_;
  Index w_panels_;
  Index block_panels_ = 0;
  int threads_ = 1;
  Index strips_ = 1;
  Index row_runs_ = 1;
};

}  // namespace

void gemm(const Context& ctx, const Operand& a, const Operand& w, const GemmOptions& options, const TensorView& out) {
  if (out.count() == 0) {
    return;
  }
  const DefaultFloatMode mode;
  const Matrix whole = matrix_of(out);
  const Index parts = a.quantized() != nullptr ? part_count(*a.quantized()) : 1;
  for (Index part = 0; part < parts; ++part) {
    GemmInput left = input_of(a, part, parts);
    GemmInput right = input_of(w, 0, 1);
    if (left.depth == 0) {  // there is no scale to read, and the result is the bias
      left.q = right.q = std::nullopt;
    }
    Product(ctx, left, right).run(options.bias, whole.slice(part * left.rows, left.rows));
  }
}

}  // namespace nybble::cpu
