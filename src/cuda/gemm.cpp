// A product: choose a route, stage both operands for it, run it, and finish what it could not fuse.
#include "cuda/epilogue.h"
#include "cuda/few_tokens.h"

namespace nybble::cuda {
namespace {

/// One way to run a product on cuBLASLt. With `direct` it writes the result itself, and otherwise float32 sums.
struct Attempt {
  StagedOperand a;
  StagedOperand w;
  LtProblem problem;
  bool direct;
};

class GpuProduct {
 public:
  GpuProduct(const Queue& queue, const GemmCall& call, const JobStack& jobs)
      : queue_(queue),
        call_(call),
        jobs_(jobs),
        out_(jobs.first.out),
        a_(call, jobs, true),
        w_(call, jobs, false),
        platform_{queue.capability(), cublaslt_version()} {}

  /// Leaves a product of a few tokens in `pending`.
  void run(const std::optional<GpuSolution>& chosen, bool is_forced, FewTokensLaunch& pending) const {
    const GpuSolution solution = chosen.value_or(GpuSolution{default_kernel()});
    if (a_.depth == 0) {
      const Tensor sums = new_sums(out_.rows, out_.cols);
      queue_.zero(sums);
      Epilogue{call_, jobs_}.apply(queue_, sums);
      return;
    }
    if (takes_few_tokens(solution.kernel, a_, w_)) {
      pending.add(solution.kernel, jobs_.first, a_, w_);
      return;
    }
    if (is_forced && takes_few_tokens(solution.kernel, a_.route, w_.route, a_.lines)) {
      throw ValueError(
          "matmul: the solution does not support this problem: each line of b must be whole, aligned runs of 16 bytes");
    }
    const auto run_with = [&](const std::optional<LtAlgorithm>& algorithm) {
      return for_each_attempt([&](Attempt& attempt) {
        const std::shared_ptr<LtKernel> kernel = find_lt_kernel(queue_, attempt.problem, algorithm);
        return kernel && run_cublaslt(attempt, *kernel);
      });
    };
    if (solution.kernel == GpuKernel::kScaled && can_scale()) {
      run_scaled();
    } else if (solution.algorithm && run_with(solution.algorithm)) {
      return;
    } else if (solution.algorithm && is_forced) {
      throw ValueError("matmul: cuBLASLt refuses the solution's algorithm for this problem");
    } else if (!run_with(std::nullopt)) {
      if (!can_scale()) {
        throw DeviceError("linear: cuBLASLt has no kernel for ", a_.lines, " x ", a_.depth, " x ", w_.lines);
      }
      run_scaled();
    }
  }

  [[nodiscard]] std::vector<Solution> solutions(bool with_algorithms) const {
    std::vector<LtAlgorithm> algorithms;
    const bool has_cublaslt = a_.depth == 0 || for_each_attempt([&](const Attempt& attempt) {
                                algorithms = suggest_lt_algorithms(queue_, attempt.problem);
                                return !algorithms.empty();
                              });
    std::vector<Solution> found;
    if (has_cublaslt || !can_scale()) {
      found.push_back(GpuSolution{}.solution());
    }
    for (std::size_t i = 1; with_algorithms && i < algorithms.size(); ++i) {  // the first is the heuristic's own
      found.push_back(GpuSolution{.algorithm = algorithms[i]}.solution());
    }
    if (can_scale()) {
      found.push_back(GpuSolution{GpuKernel::kScaled}.solution());
    }
    for (const GpuKernel kernel : {GpuKernel::kLanes, GpuKernel::kFragments}) {
      if (a_.depth != 0 && takes_few_tokens(kernel, a_, w_)) {
        found.insert(kernel == default_kernel() ? found.begin() : found.end(), GpuSolution{kernel}.solution());
      }
    }
    return found;
  }

 private:
  [[nodiscard]] Route route_for(NarrowCores cores) const { return choose_route(a_.route, w_.route, platform_, cores); }
  [[nodiscard]] bool can_scale() const { return route_for(NarrowCores::kNever) == Route::kScaledBFloat16; }

  [[nodiscard]] GpuKernel default_kernel() const {
    for (const GpuKernel kernel : {GpuKernel::kFragments, GpuKernel::kLanes}) {
      if (takes_few_tokens(kernel, a_, w_) && !is_narrow(route_for(call_.narrow_cores))) {
        return kernel;
      }
    }
    return GpuKernel::kCublasLt;
  }

  [[nodiscard]] Tensor new_sums(Index rows, Index cols) const {
    return queue_.context().empty({jobs_.count, rows, round_up(cols, 8)}, DType::kFloat32);
  }

  /// Best first, until `take` returns true.
  template <class Take>
  [[nodiscard]] bool for_each_attempt(const Take& take) const {
    for (const NarrowCores cores : {call_.narrow_cores, NarrowCores::kNever}) {
      const Route route = route_for(cores);
      for (const bool direct : {true, false}) {
        std::optional<Attempt> attempt = route == Route::kScaledBFloat16 ? std::nullopt : plan(route, direct);
        if (attempt && take(*attempt)) {
          return true;
        }
      }
    }
    return false;
  }

  [[nodiscard]] bool takes_line_scales(Route route) const {
    if (route == Route::kRegroupedFp8) {
      const Scheme rows{.block = Block::row()};
      return choose_route({&rows}, {&rows}, platform_, NarrowCores::kAuto) == Route::kRowFp8;
    }
    return route == Route::kRowFp8 || (route == Route::kTensorFp8 && a_.route.scheme->block == Block::tensor() &&
                                       w_.route.scheme->block == Block::tensor());
  }

  [[nodiscard]] std::optional<Attempt> plan(Route route, bool direct) const {
    const StagedOperand a(a_, route, takes_line_scales(route));
    const StagedOperand w(w_, route, takes_line_scales(route));
    LtProblem problem{a.side, w.side, a.depth, jobs_.count, route == Route::kTf32};
    if (route != Route::kBlockFp8) {
      problem.a.lines = a_.lines;  // only that route's scales depend on the padded count
      problem.w.lines = std::min(problem.w.lines, round_up(w_.lines, 8));
    }
    if (!direct) {
      problem.out_leading = round_up(problem.w.lines, 8);
      problem.out_stride = jobs_.count > 1 ? problem.a.lines * problem.out_leading : 0;
      return Attempt{a, w, problem, false};
    }
    if (problem.a.lines != out_.rows || problem.w.lines != out_.cols || out_.row_stride >= kLongestLine ||
        !Epilogue{call_, jobs_, a.owed, w.owed}.fits_cublaslt()) {
      return std::nullopt;
    }
    problem.out_type = type_of(out_.dtype);
    problem.out_leading = out_.row_stride;
    problem.out_stride = jobs_.out;
    problem.has_bias = jobs_.first.bias.has_value();
    problem.has_gelu = call_.activation == Activation::kGeluTanh;
    problem.alpha_on_device = a.owed || w.owed;
    return Attempt{a, w, problem, true};
  }

  [[nodiscard]] bool run_cublaslt(Attempt& attempt, LtKernel& kernel) const {
    auto& [a, w, problem, direct] = attempt;
    a.stage(queue_);
    w.stage(queue_);
    const GemmJob& job = jobs_.first;
    const Epilogue epilogue{call_, jobs_, a.owed, w.owed};
    const Tensor scalars = problem.alpha_on_device ? epilogue.scalars(queue_) : Tensor{};
    alignas(16) float on_host[kBetaOffset + 1] = {direct ? call_.alpha : 1};
    on_host[kBetaOffset] = direct && job.c ? call_.beta : 0;
    const Tensor sums = direct ? Tensor{} : new_sums(problem.a.lines, problem.w.lines);
    void* out = direct ? out_.data : sums.data;
    const bool ran = run_lt_kernel(
        queue_, kernel,
        {a.values, a.scales, w.values, w.scales, job.bias ? job.bias->data : nullptr,
         problem.alpha_on_device ? scalars.as<float>() : on_host, direct && job.c ? job.c->data : out, out});
    if (ran && !direct) {
      epilogue.apply(queue_, sums);
    }
    return ran;
  }

  void run_scaled() const {
    StagedOperand a(a_, Route::kScaledBFloat16, false);
    StagedOperand w(w_, Route::kScaledBFloat16, false);
    a.stage(queue_);
    w.stage(queue_);
    ScaledGemmConfig config{.period_shift = kWhole};
    const auto scale_sums = [&](const GemmInput& x, int& is_scaled, Encoding& encoding) {
      if (x.route.needs_scaled_sums()) {
        is_scaled = 1;
        encoding = x.q.encoding;
        config.period_shift = std::min(config.period_shift, encoding.along_shift);
      }
    };
    scale_sums(a_, config.a_is_scaled, config.a);
    scale_sums(w_, config.w_is_scaled, config.w);
    const Tensor sums = new_sums(out_.rows, out_.cols);
    queue_.launch(config, ceil_div(out_.rows, kTile) * ceil_div(out_.cols, kTile),
                  {view_of(a.decoded), view_of(w.decoded), a_.q.view, w_.q.view, view_of(matrix_of(sums))},
                  ScaledGemmConfig::kSharedBytes);
    Epilogue{call_, jobs_, a.owed, w.owed}.apply(queue_, sums);
  }

  const Queue& queue_;
  const GemmCall& call_;
  const JobStack& jobs_;
  Matrix out_;
  GemmInput a_;
  GemmInput w_;
  Platform platform_;
};

bool is_empty(const GemmJob& job) { return job.a.lines == 0 || job.w.lines == 0; }

}  // namespace

void gemm(const Context& ctx, const GemmCall& call, const Solution* solution, bool is_forced) {
  for (const GemmJob& job : call.jobs) {
    if (std::max({job.a.depth * numerics::part_count(call.precision), job.a.lines, job.w.lines}) > kLongestLine) {
      throw ShapeError("linear: the product is ", job.a.lines, " x ", job.a.depth, " x ", job.w.lines,
                       ", but a GPU takes at most 2^28 elements a side");
    }
  }
  const Queue queue(ctx);
  const auto chosen = solution != nullptr ? std::optional(GpuSolution::of(*solution)) : std::nullopt;
  FewTokensLaunch pending(queue, call);
  if (call.amax != nullptr) {
    queue.zero({call.amax, Shape{1}});
  }
  const bool is_batch = !call.jobs.empty() && JobStack(call.jobs).count > 1 && !is_empty(call.jobs[0]);
  for (const GemmJob& job : is_batch ? call.jobs.first(1) : call.jobs) {
    if (!is_empty(job)) {
      GpuProduct(queue, call, JobStack(is_batch ? call.jobs : std::span(&job, 1))).run(chosen, is_forced, pending);
    } else if (job.bias_grad != nullptr) {
      queue.zero({job.bias_grad, Shape{job.w.lines}});
    }
  }
  pending.flush();
}

bool gemm_can_quantize(const Context& /*ctx*/, const QuantizedTensor& /*out*/, const QuantizeOptions& /*options*/) {
  return false;
}

std::vector<Solution> gemm_solutions(const Context& ctx, const GemmCall& call) {
  const auto job = std::ranges::find_if_not(call.jobs, is_empty);
  if (job == call.jobs.end()) {
    return {GpuSolution{}.solution()};
  }
  // An algorithm is for one shape, so unequal groups leave the choice to the heuristic.
  const bool is_even =
      std::ranges::all_of(call.jobs, [&](const GemmJob& other) { return other.a.lines == job->a.lines; });
  const Queue queue(ctx);
  return GpuProduct(queue, call, JobStack({job, call.jobs.end()})).solutions(is_even);
}

}  // namespace nybble::cuda
