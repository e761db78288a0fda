// Runs the jobs of a call as one. Threads share each large product, and take small ones whole, the largest first.
#include "cpu/formula_compiler.h"
#include "cpu/gemm/product.h"
#include "cpu/parallel.h"

namespace nybble::cpu {
namespace {

/// Roughly the cycles on one thread. A few rows cost as much as reading the other operand.
double work_of(const GemmJob& job, const GemmCall& call) {
  const double lines = static_cast<double>(job.a.lines + 8) * static_cast<double>(job.w.lines + 8);
  const double width = job.a.q == nullptr && job.a.plain.dtype != DType::kBFloat16 ? 2 : 1;
  const int parts = numerics::part_count(call.precision);
  return job.a.lines == 0 || job.w.lines == 0 ? 0 : lines * static_cast<double>(job.a.depth + 16) * width * parts / 64;
}

class Division {
 public:
  Division(const Context& ctx, const GemmCall& call, const Schedule& wish) : call_(call) {
    for (const GemmJob& job : call.jobs) {
      total_ += work_of(job, call);
    }
    threads_ = wish.threads != 0 ? std::min(wish.threads, most_threads(ctx)) : threads_for(ctx, total_);
  }

  static int most_threads(const Context& ctx) { return threads_for(ctx, 1e18); }

  [[nodiscard]] double cycles() const { return total_; }
  [[nodiscard]] int threads() const { return threads_; }
  /// A job of one thread must be small enough that the others do not wait long for the last.
  [[nodiscard]] int threads_of(const GemmJob& job) const {
    constexpr double kCyclesWorthSharing = 200000;
    const double work = work_of(job, call_);
    return work == total_ || (work > total_ / (4 * threads_) && work > kCyclesWorthSharing) ? threads_ : 1;
  }

 private:
  const GemmCall& call_;
  double total_ = 0;
  int threads_;
};

/// Calls `body(index, next, thread)` for each index from `first` to `end`. A thread claims `next` before it needs it.
template <class Body>
void for_each_with_next(int threads, Index first, Index end, const Body& body) {
  const Index run = std::max<Index>((end - first) / (Index{64} * threads), 1);
  std::atomic<Index> unclaimed = first + threads * run;
  parallel_for(threads, first < end ? threads : 0, [&](Index worker, int thread) {
    for (Index i = first + worker * run, next = 0; i < end; i = next) {
      next = (i + 1 - first) % run != 0 ? i + 1 : unclaimed.fetch_add(run);
      body(i, next, thread);
    }
  });
}

void run_many(const Context& ctx, const GemmCall& call, const Schedule& wish, const TileQuantizer* quantizer) {
  const Division division(ctx, call, wish);
  std::vector<std::pair<double, const GemmJob*>> jobs;
  for (const GemmJob& job : call.jobs) {
    if (const double work = work_of(job, call); work != 0) {
      jobs.emplace_back(-work, &job);
    }
  }
  if (!std::ranges::is_sorted(jobs)) {
    std::ranges::sort(jobs);
  }

  // Neighbours that are alike share a plan.
  std::vector<Index> plan_of(jobs.size());
  std::vector<const GemmJob*> planned;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    if (planned.empty() || !CpuProduct::is_alike(*planned.back(), *jobs[i].second)) {
      planned.push_back(jobs[i].second);
    }
    plan_of[i] = std::ssize(planned) - 1;
  }
  std::vector<std::optional<CpuProduct>> plans(planned.size());
  parallel_for(division.threads(), std::ssize(plans), [&](Index i, int) {  // planning reads every scale
    plans[i].emplace(call, *planned[i], wish, division.threads_of(*planned[i]), quantizer);
  });

  const auto plan = [&](Index i) -> const CpuProduct& { return *plans[plan_of[i]]; };  // NOLINT(*-optional-access)
  const Index count = std::ssize(jobs);
  Interruption interruption(division.cycles());
  Index shared = 0;
  for (; shared < count && division.threads_of(*jobs[shared].second) > 1; ++shared) {
    CpuProduct(plan(shared), *jobs[shared].second)
        .run(Scratch(ctx, 1, plan(shared).scratch_bytes()).of(0), interruption);
  }
  Index bytes = 0;
  for (Index i = shared; i < count; ++i) {
    bytes = std::max(bytes, plan(i).scratch_bytes());
  }
  const Scratch scratch(ctx, division.threads(), bytes);
  for_each_with_next(division.threads(), shared, count, [&](Index i, Index next, int thread) {
    const Ahead following = next < count ? plan(next).first_read(*jobs[next].second) : Ahead{};
    CpuProduct(plan(i), *jobs[i].second, following).run(scratch.of(thread), interruption);
  });
  interruption.rethrow();
}

}  // namespace

void gemm(const Context& ctx, const GemmCall& call, const Solution* solution, bool is_forced) {
  if (call.formula != nullptr) {
    float32_loop_of(*call.formula);  // compiles it here, where that may throw
  }
  const DefaultFloatMode mode;
  if (call.amax != nullptr) {
    *call.amax = 0;
  }
  for (const GemmJob& job : call.jobs) {
    std::fill_n(job.bias_grad, job.bias_grad != nullptr ? job.w.lines : 0, 0.0F);
  }
  const Schedule wish = solution != nullptr ? Schedule::of(*solution) : Schedule{};
  const auto is_tall = [&](const GemmJob& job) {
    return job.a.lines > std::max<Index>(most_dot_rows(problem_of({job.a, call}, {job.w, call})), 0);
  };
  if (is_forced && wish.flow == Flow::kDot && !call.jobs.empty() && std::ranges::all_of(call.jobs, is_tall)) {
    throw ValueError("solution 'dot' does not support this problem: every group has too many rows");
  }
  std::optional<TileQuantizer> storage;
  const TileQuantizer* quantizer = call.quantized != nullptr
                                       ? &storage.emplace(ctx, std::span(&call.quantized, 1), *call.quantize_options)
                                       : nullptr;
  if (call.jobs.size() != 1) {
    run_many(ctx, call, wish, quantizer);
  } else if (work_of(call.jobs[0], call) != 0) {
    const CpuProduct product(call, call.jobs[0], wish, Division(ctx, call, wish).threads(), quantizer);
    Interruption interruption(work_of(call.jobs[0], call));
    product.run(Scratch(ctx, 1, product.scratch_bytes()).of(0), interruption);
    interruption.rethrow();
  }
}

bool gemm_can_quantize(const Context& /*ctx*/, const QuantizedTensor& out, const QuantizeOptions& options) {
  const Block block = out.scheme.block;
  return out.shape.count() != 0 &&
         (options.delayed || (block.across == 1 && block.along != Block::kWhole && !out.global));
}

std::vector<Solution> gemm_solutions(const Context& ctx, const GemmCall& call) {
  const GemmJob& largest = *std::ranges::max_element(call.jobs, {}, [&](const GemmJob& j) { return work_of(j, call); });
  const Division division(ctx, call, {});
  if (work_of(largest, call) == 0 || largest.a.depth == 0) {
    return {Schedule{}.solution()};
  }
  const CpuProduct product(call, largest, {}, division.threads_of(largest), nullptr);
  const bool is_alone = call.jobs.size() == 1;
  std::vector<Schedule> schedules = product.workload().alternatives(
      product.schedule(), is_alone ? Division::most_threads(ctx) : product.schedule().threads);
  schedules.insert(schedules.begin(), product.schedule());
  if (std::ranges::any_of(call.jobs, [&](const GemmJob& job) { return job.a.lines != largest.a.lines; })) {
    schedules.insert(schedules.begin(), Schedule{});
  }
  std::vector<Solution> solutions;
  for (Schedule& schedule : schedules) {
    schedule.threads = is_alone ? schedule.threads : division.threads();
    if (std::ranges::find(solutions, schedule.solution()) == solutions.end()) {
      solutions.push_back(schedule.solution());
    }
  }
  return solutions;
}

void check_gemm_solution(const Context& /*ctx*/, const tuning::GemmProblem& problem, const Solution& solution,
                         bool is_forced) {
  const Schedule schedule = Schedule::of(solution);
  const char* reason = obstacle(schedule.flow.value_or(Flow::kBlocked), problem.a.transposed, !problem.b.transposed);
  const Index dot_rows = most_dot_rows(problem);
  const bool is_own_order = schedule.order == ForcedOrder::kNone;
  if (schedule.flow == Flow::kDot) {
    const bool fits = is_own_order && (problem.groups != 0 ? 0 : problem.m) <= dot_rows;
    reason =
        fits ? nullptr : "it is for a few rows of a; a quantized b needs blocks along the sum, and an a in one part";
  } else if (is_forced && schedule.flow && is_own_order && problem.m <= dot_rows) {
    reason = "so few rows sum in the order of 'dot'; add family=panels to force another";
  }
  if (!is_own_order && !is_forced) {
    reason = "another family sums in another order, so only a call can ask for it";
  } else if (problem.threads != 0 && schedule.threads > problem.threads) {
    reason = "it wants more threads than the program allows";
  }
  if (reason != nullptr) {
    throw ValueError("solution '", solution.text(), "' does not support this problem: ", reason);
  }
}

}  // namespace nybble::cpu
