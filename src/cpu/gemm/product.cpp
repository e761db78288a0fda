#include "cpu/gemm/product.h"

#include <atomic>

#include "cpu/gemm/claims.h"
#include "cpu/parallel.h"

namespace nybble::cpu {
namespace {

constexpr Index kPadding = 64;  // of arrays for columns

/// Run `index` of `runs` nearly equal runs of `count`, each of whole `unit`s.
std::pair<Index, Index> share(Index count, Index unit, Index runs, Index index) {
  const Index units = ceil_div(count, unit);
  return {units * index / runs * unit, std::min(units * (index + 1) / runs * unit, count)};
}

Matrix from_corner(const Matrix& x, Index row, Index col) { return corner_of(x, {row, col}); }

void read_row(const Matrix& x, Index col, Index count, float* out) {
  read_vector_kernel()({x.at(0, col), x.dtype, 1, count, count, x.col_stride}, out);
}

/// Scales are few, so those of whole rows or short runs are fetched at once.
void fetch_scales(const QuantizedMatrix& q, Region region) {
  const Index size = q.scheme.scale_format ? 1 : 4;
  const Index first = q.scale_index(region.row, region.col) * size;
  const Index last = q.scale_index(region.row + region.rows - 1, region.col + region.cols - 1) * size;
  for (Index byte = first; byte <= last;
       byte += region.cols == q.cols ? 64 : std::max<Index>(q.scale_cols * size, 64)) {
    __builtin_prefetch(q.scales + byte, 0, 2);
  }
}

/// `region` of `x`, whose columns are the depth, as far as it exists.
[[gnu::always_inline]] inline Ahead ahead_of(const GemmInput& x, Region region) {
  region.rows = std::min(region.rows, x.rows - region.row);
  region.cols = std::min(region.cols, x.depth - region.col);
  if (region.rows <= 0 || region.cols <= 0) {
    return {};
  }
  const Region stored = x.runs_across_lines() ? Region{region.col, region.row, region.cols, region.rows} : region;
  if (x.q && stored.cols == x.q->cols) {
    fetch_scales(*x.q, stored);
  }
  return x.q ? Ahead(*x.q, stored) : Ahead(x.runs_across_lines() ? x.plain.transposed() : x.plain, stored);
}

}  // namespace

/// A region of the output, and one thread's memory for it.
struct CpuProduct::Task {
  Task(const CpuProduct& product, std::byte* scratch) {
    const auto take = [&](Index count) {
      bytes += round_up(count, 64);
      return scratch == nullptr ? nullptr : scratch + bytes - round_up(count, 64);
    };
    const auto floats = [&](Index count) { return static_cast<float*>(static_cast<void*>(take(4 * count))); };
    const bool blocked = product.schedule_.flow == Flow::kBlocked;
    const Index lanes = product.traits_.lanes;
    const Index rows = product.streams_a() ? product.strip_lines_ : product.run_lines_;
    const Index cols = round_up(product.streams_a() ? product.run_lines_ : product.strip_lines_, kPadding);
    row_factors = floats(rows);
    col_factors = floats(cols);
    bias = floats(cols);
    alphas = floats(cols);
    part_bytes = blocked ? product.strip_lines_ / lanes * product.layout_.bytes
                         : (product.plan_.is_dot ? dot_scratch_bytes(product.w_, cols) : kStagedBytes);
    strip = take(product.other().parts * part_bytes);
    const bool one_pass = product.depths_ * product.plan_.terms.count == 1;
    const Index unblocked = std::max(product.run_lines_ * lanes, product.plan_.is_dot ? kMostPlainDotRows * cols : 0);
    sums = floats(blocked ? (one_pass ? 0 : product.run_lines_ * product.strip_lines_) : unblocked);
    if (product.quantizer_ != nullptr) {
      const Index band = blocked ? std::min(rows, product.schedule_.band) : rows;
      finished = {take(4 * band * cols), DType::kFloat32, band, cols, cols, 1};
      workspace = take(product.quantizer_->workspace_bytes(quantized_rows(), cols));
    }
  }

  [[nodiscard]] Index quantized_rows() const { return ceil_div(8192, finished.cols); }  // so many stay in L1

  Region region;
  const std::byte* panels = nullptr;  ///< of the block, from the task's first line on
  float* column_sums = nullptr;       ///< of the whole output
  mutable numerics::u32 amax = 0;

  float* row_factors;
  float* col_factors;
  float* bias;
  float* alphas;
  Index part_bytes;
  std::byte* strip;
  float* sums;
  Matrix finished;  ///< on its way to the quantizer
  std::byte* workspace = nullptr;
  Index bytes = 0;
};

CpuProduct::CpuProduct(const GemmCall& call, const GemmJob& job, const Schedule& wish, int most_threads,
                       const TileQuantizer* quantizer)
    : call_(call),
      job_(&job),
      quantizer_(quantizer),
      a_(job.a, call),
      w_(job.w, call),
      traits_(kernel_traits()),
      plan_(plan_gemm(a_, w_, traits_, wish.order)),
      schedule_(workload().complete(wish, most_threads)),
      layout_(plan_, traits_.lanes, schedule_.flow == Flow::kStreamW ? w_ : a_),
      depths_(std::max<Index>(ceil_div(a_.depth, plan_.panel_depth), 1)),
      strips_(workload().strip_count(schedule_)) {
  const Index col_unit = quantizer != nullptr ? quantizer->needs().cols : traits_.lanes;
  packed_unit_ = streams_a() ? col_unit : traits_.lanes;
  const bool is_in_pairs = schedule_.flow == Flow::kBlocked && plan_.family == Family::kInt8;  // as its tiles are
  other_unit_ = streams_a() ? traits_.lanes : std::max(col_unit, is_in_pairs ? 2 * traits_.lanes : 0);
  block_lines_ = round_up(ceil_div(packed().rows, ceil_div(packed().rows, schedule_.block)), packed_unit_);
  run_lines_ = round_up(ceil_div(block_lines_, schedule_.runs), packed_unit_);
  strip_lines_ = round_up(ceil_div(other().rows, strips_), other_unit_);
  packed_bytes_ = plan_.is_dot ? a_.rows * w_.parts * token_bytes(a_.depth) : panel_offset(depths_, 0);
  const Index sums = job.bias_grad != nullptr ? ceil_div(a_.rows, traits_.tile_rows) * round_up(w_.rows, kPadding) : 0;
  shared_bytes_ = packed_bytes_ + 4 * sums;
  task_bytes_ = Task(*this, nullptr).bytes;
}

bool CpuProduct::is_alike(const GemmJob& left, const GemmJob& right) {
  const auto key = [](const GemmOperand& x) {
    return std::tuple(x.lines, x.depth, x.plain.dtype, x.runs_across_lines());
  };
  return left.a.q == nullptr && left.w.q == nullptr && right.a.q == nullptr && right.w.q == nullptr &&
         key(left.a) == key(right.a) && key(left.w) == key(right.w);
}

Ahead CpuProduct::first_read(const GemmJob& job) const {
  GemmInput x = other();
  x.plain = (streams_a() ? job.a : job.w).plain;
  return ahead_of(x, schedule_.flow == Flow::kBlocked ? Region{0, 0, strip_lines_, plan_.panel_depth}
                                                      : Region{0, 0, traits_.lanes, x.depth});
}

Index CpuProduct::depth_of(Index index) const {
  return std::min(plan_.panel_depth, a_.depth - index * plan_.panel_depth);
}

Index CpuProduct::panel_offset(Index depth, int part) const {
  return (depth * packed().parts + part) * (block_lines_ / traits_.lanes) * layout_.bytes;
}

void CpuProduct::run(std::byte* scratch, Interruption& interruption) const {
  auto* column_sums = static_cast<float*>(static_cast<void*>(scratch + packed_bytes_));
  for (Index first = 0; first < packed().rows && !interruption.is_requested(); first += block_lines_) {
    const Index lines = std::min(block_lines_, packed().rows - first);
    Claims pieces(plan_.is_dot ? lines : ceil_div(lines, piece_lines()) * depths_, schedule_.threads);
    Claims tasks(strips_ * schedule_.runs, schedule_.threads);
    const auto work = [&](Index worker, int thread) {
      pieces.take(worker, [&](Index index) { pack_piece(first, lines, index, scratch); });
      pieces.wait();
      tasks.take(worker, [&](Index index) {
        const auto [top, bottom] = share(lines, packed_unit_, schedule_.runs, index / strips_);
        const auto [left, right] = share(other().rows, other_unit_, strips_, index % strips_);
        Task task(*this, scratch + shared_bytes_ + thread * task_bytes_);
        task.region = streams_a() ? Region{left, first + top, right - left, bottom - top}
                                  : Region{first + top, left, bottom - top, right - left};
        task.panels = scratch + top / traits_.lanes * layout_.bytes;
        task.column_sums = job_->bias_grad != nullptr ? column_sums : nullptr;
        if (top < bottom && left < right && !interruption.is_requested()) {
          run_task(task);
        }
      });
    };
    // Even a serial loop's fence would be much of a tiny job.
    schedule_.threads == 1 ? work(0, 0) : parallel_for(schedule_.threads, schedule_.threads, work);
  }
  if (job_->bias_grad != nullptr) {
    add_column_sums(column_sums);
  }
}

/// Of the block of `lines` from `first` on. Consecutive pieces continue each other in memory.
void CpuProduct::pack_piece(Index first, Index lines, Index index, std::byte* panels) const {
  const GemmInput& x = packed();
  if (plan_.is_dot) {
    dot_kernels(plan_.family).order_token(a_, index, w_, plan_.family, panels);
    return;
  }
  const Index pieces = ceil_div(lines, piece_lines());
  const Index line = (x.runs_across_lines() ? index % pieces : index / depths_) * piece_lines();
  const Index depth = x.runs_across_lines() ? index / pieces : index % depths_;
  const Region region{first + line, depth * plan_.panel_depth, std::min(piece_lines(), lines - line), depth_of(depth)};
  for (int part = 0; part < x.parts; ++part) {
    pack_kernel()(x, schedule_.flow == Flow::kBlocked ? Use::kBroadcast : Use::kLanes, part, region, layout_,
                  panels + panel_offset(depth, part) + line / traits_.lanes * layout_.bytes);
  }
}

void CpuProduct::run_task(Task& task) const {
  const Region region = task.region;
  const Index padded = round_up(region.cols, kPadding);
  line_factors(a_, region.row, region.rows, task.row_factors);
  line_factors(w_, region.col, region.cols, task.col_factors);
  std::fill(task.col_factors + region.cols, task.col_factors + padded, 0.0F);
  job_->bias ? read_row(*job_->bias, region.col, region.cols, task.bias) : void(std::fill_n(task.bias, padded, 0.0F));
  if (call_.alphas) {
    read_row(*call_.alphas, region.col, region.cols, task.alphas);
  }
  for (Index i = 0; call_.has_alpha() && i < padded; ++i) {
    task.alphas[i] = call_.alphas ? call_.alpha * task.alphas[i] : call_.alpha;
  }

  if (plan_.is_dot) {
    w_.q ? multiply_dots(task) : multiply_plain_dots(task);
  } else if (schedule_.flow == Flow::kBlocked) {
    multiply_blocked(task);
  } else {
    multiply_streamed(task);
  }
  if (call_.amax != nullptr) {
    const std::atomic_ref amax(*static_cast<numerics::u32*>(static_cast<void*>(call_.amax)));
    for (numerics::u32 seen = amax; seen < task.amax && !amax.compare_exchange_weak(seen, task.amax);) {
    }
  }
}

void CpuProduct::push_outputs(AheadQueue& ahead, Region region) const {
  region.cols = std::min(region.cols, w_.rows - region.col);
  if (region.cols <= 0) {
    return;
  }
  for (const std::optional<Matrix>* x : {&job_->c, &job_->aux}) {
    if (*x && (*x)->data != job_->out.data) {
      ahead.push({**x, region});
    }
  }
  if (quantizer_ == nullptr) {
    ahead.push({job_->out, region});
    return;
  }
  const QuantizedMatrix q = matrix_of(*call_.quantized);
  region.row += job_->first_row;
  fetch_scales(q, region);
  ahead.push({q, region});
}

/// What the band that follows will need: the one from `row` on, or else the first of the next depth or, probably,
/// strip.
AheadQueue CpuProduct::ahead_of_band(Region region, Index depth, Index row) const {
  AheadQueue ahead;
  if (row == region.rows) {
    row = 0;
    depth = (depth + 1) % depths_;
    region.col += depth == 0 ? region.cols : 0;
    ahead.push(region.col < w_.rows
                   ? ahead_of(w_, {region.col, depth * plan_.panel_depth, region.cols, plan_.panel_depth})
                   : following_);
  }
  if (depth + 1 == depths_) {
    push_outputs(ahead, {region.row + row, region.col, std::min(schedule_.band, region.rows - row), region.cols});
  }
  return ahead;
}

void CpuProduct::multiply_blocked(const Task& task) const {
  const Region region = task.region;
  const numerics::Terms& terms = plan_.terms;
  Pack* pack = pack_kernel();
  MultiplyBlock* multiply = multiply_block_kernel();
  for (Index depth = 0; depth < depths_; ++depth) {
    for (int part = 0; part < w_.parts; ++part) {
      pack(w_, Use::kLanes, part, {region.col, depth * plan_.panel_depth, region.cols, depth_of(depth)}, layout_,
           task.strip + part * task.part_bytes);
    }
    for (Index row = 0; row < region.rows; row += schedule_.band) {
      const Index rows = std::min(schedule_.band, region.rows - row);
      const Epilogue epilogue = depth + 1 == depths_ ? epilogue_at(task, row) : Epilogue{};
      AheadQueue ahead = ahead_of_band(region, depth, row + rows);
      for (int term = 0; term < terms.count; ++term) {
        const bool is_last = depth + 1 == depths_ && term + 1 == terms.count;
        multiply({task.panels + panel_offset(depth, terms.a[term]) + row / traits_.lanes * layout_.bytes,
                  task.strip + terms.w[term] * task.part_bytes, rows, region.cols, depth_of(depth),
                  task.sums + row * strip_lines_, depth == 0 && term == 0, is_last ? &epilogue : nullptr},
                 layout_, ahead, finish_tile_kernel());
      }
      if (depth + 1 == depths_) {
        quantize(task, row, rows);
      }
    }
  }
}

void CpuProduct::multiply_streamed(const Task& task) const {
  const Region region = task.region;
  const Index first = streams_a() ? region.row : region.col;
  const Index lines = streams_a() ? region.rows : region.cols;
  const Index panels = ceil_div(streams_a() ? region.cols : region.rows, traits_.lanes);
  const numerics::Terms& terms = plan_.terms;
  const int* packed_parts = streams_a() ? terms.w : terms.a;
  const int* staged_parts = streams_a() ? terms.a : terms.w;
  const Epilogue epilogue = epilogue_at(task, 0);
  Stage* stage = stage_kernel();
  MultiplyStaged* multiply = multiply_staged_kernel();
  for (Index line = 0; line < lines; line += traits_.lanes) {
    const Index count = std::min(traits_.lanes, lines - line);
    AheadQueue ahead;
    const Index next = first + line + traits_.lanes;
    ahead.push(next < other().rows ? ahead_of(other(), {next, 0, traits_.lanes, a_.depth}) : following_);
    if (streams_a()) {
      push_outputs(ahead, {first + line, region.col, count, region.cols});
    }
    for (Index depth = 0; depth < depths_; ++depth) {
      for (int part = 0; part < other().parts; ++part) {
        stage(other(), part, {first + line, depth * plan_.panel_depth, count, depth_of(depth)}, layout_,
              task.strip + part * task.part_bytes);
      }
      for (int term = 0; term < terms.count; ++term) {
        multiply(
            {task.strip + staged_parts[term] * task.part_bytes, task.panels + panel_offset(depth, packed_parts[term]),
             panels, depth_of(depth), task.sums, depth == 0 && term == 0},
            layout_, ahead);
      }
    }
    finish_squares_kernel()(task.sums, streams_a() ? Side::kA : Side::kW,
                            streams_a() ? Region{line, 0, count, region.cols} : Region{0, line, region.rows, count},
                            epilogue);
  }
  quantize(task, 0, region.rows);
}

void CpuProduct::multiply_dots(const Task& task) const {
  const Region region = task.region;
  const Epilogue epilogue = epilogue_at(task, 0);
  MultiplyDots* multiply = dot_kernels(plan_.family).multiply;
  // The kernel fetches only what lies that far ahead.
  const Index first_lines =
      std::min(region.cols, ceil_div(kDotLookahead, w_.q->row_bytes));  // NOLINT(*-optional-access)
  for (Ahead first = ahead_of(w_, {region.col, 0, first_lines, w_.depth}); !first.is_done();) {
    first.step();
  }
  FinishSquares* finish = finish_squares_kernel();
  for (Index line = 0; line < region.cols; line += traits_.lanes) {
    const Index count = std::min(traits_.lanes, region.cols - line);
    multiply({task.panels, region.rows, w_, region.col + line, count, plan_.family, task.strip, task.sums});
    finish(task.sums, Side::kA, {0, line, region.rows, count}, epilogue);
  }
  quantize(task, 0, region.rows);
}

void CpuProduct::multiply_plain_dots(const Task& task) const {
  const Region region = task.region;
  multiply_plain_dots_kernel()(
      {task.panels, region.rows, w_, region.col, region.cols, plan_.family, task.strip, task.sums});
  finish_tile_kernel()(task.sums, kMostPlainDotRows * traits_.lanes, {0, 0, region.rows, region.cols},
                       epilogue_at(task, 0));
  quantize(task, 0, region.rows);
}

Epilogue CpuProduct::epilogue_at(const Task& task, Index row) const {
  const Index top = task.region.row + row;
  const Index left = task.region.col;
  const auto corner = [&](const std::optional<Matrix>& x) { return x ? std::optional(from_corner(*x, top, left)) : x; };
  const Index stride = round_up(w_.rows, kPadding);
  Epilogue epilogue{
      .out = quantizer_ != nullptr ? task.finished : from_corner(job_->out, top, left),
      .row_factors = task.row_factors + row,
      .col_factors = task.col_factors,
      .bias = task.bias,
      .alphas = call_.has_alpha() ? task.alphas : nullptr,
      .beta = call_.beta,
      .c = corner(job_->c),
      .aux = corner(job_->aux),
      .activation = call_.activation,
      .formula = call_.formula,
      .backward = call_.backward,
      .amax = call_.amax != nullptr ? &task.amax : nullptr,
      .column_sums = task.column_sums != nullptr ? task.column_sums + top / traits_.tile_rows * stride + left : nullptr,
      .column_sums_stride = stride};
  epilogue.is_plain = epilogue.out.col_stride == 1 && !job_->c && call_.is_linear(*job_);
  return epilogue;
}

/// `task.finished` holds `rows` rows of the task, from `row` on.
void CpuProduct::quantize(const Task& task, Index row, Index rows) const {
  const auto region_at = [&](Index i) {
    return Region{job_->first_row + task.region.row + row + i, task.region.col,
                  std::clamp<Index>(rows - i, 0, task.quantized_rows()), task.region.cols};
  };
  for (Index i = 0; quantizer_ != nullptr && i < rows; i += task.quantized_rows()) {
    quantizer_->cast({from_corner(task.finished, i, 0), region_at(i)}, task.workspace);
  }
}

void CpuProduct::add_column_sums(const float* sums) const {
  constexpr Index kCols = 256;
  const Index stride = round_up(w_.rows, kPadding);
  parallel_for(schedule_.threads, ceil_div(w_.rows, kCols), [&](Index index, int) {
    const Index cols = std::min(kCols, w_.rows - index * kCols);
    std::array<float, kCols> totals{};
    for (Index row = 0; row < ceil_div(a_.rows, traits_.tile_rows); ++row) {
      for (Index i = 0; i < cols; ++i) {
        totals[i] += sums[row * stride + index * kCols + i];
      }
    }
    std::copy_n(totals.begin(), cols, job_->bias_grad + index * kCols);
  });
}

}  // namespace nybble::cpu
