#include "ops/gemm/choice.h"

#include "nybble/cpu.h"
#include "ops/gemm/log.h"
#include "ops/gemm/records.h"

namespace nybble {
namespace {

using tuning::GemmProblem;
using tuning::Origin;

tuning::OperandType type_of(const GemmOperand& x, bool is_b) {
  tuning::OperandType type{.transposed = x.runs_across_lines() != is_b};
  if (x.q == nullptr) {
    type.dtype = x.plain.dtype;
    return type;
  }
  type.scheme = gemm_view_of(x.q->scheme);
  type.blocks_follow_sum =
      (x.q->axis == Axis::kColumn) == x.transposed || type.scheme->block.across == type.scheme->block.along;
  type.packed = x.q->layout == Layout::kPacked;
  return type;
}

std::optional<DType> dtype_of(const std::optional<Matrix>& x) { return x ? std::optional(x->dtype) : std::nullopt; }

/// Jobs that differ in more than their rows are no one problem.
bool is_one_problem(const GemmCall& call) {
  return !call.jobs.empty() && std::ranges::all_of(call.jobs.subspan(1), [&first = call.jobs[0]](const GemmJob& job) {
    return job.w.lines == first.w.lines && job.w.depth == first.w.depth;
  });
}

GemmProblem describe(const Context& ctx, const GemmCall& call, const GemmRequest& request) {
  const GemmJob& job = *std::ranges::max_element(call.jobs, {}, [](const GemmJob& j) { return j.a.lines; });
  const bool on_cpu = ctx.device.type == Device::Type::kCpu;
  GemmProblem problem{.m = job.a.lines,
                      .n = job.w.lines,
                      .k = job.a.depth,
                      .batch = request.are_groups ? 1 : std::ssize(call.jobs),
                      .groups = request.are_groups ? std::ssize(call.jobs) : 0,
                      .a = type_of(job.a, false),
                      .b = type_of(job.w, true),
                      .out_dtype = job.out.dtype,
                      .precision = call.precision,
                      .narrow_cores = on_cpu ? NarrowCores::kAuto : call.narrow_cores,
                      .activation = call.activation,
                      .alpha = call.has_alpha(),
                      .c = dtype_of(job.c),
                      .bias = dtype_of(job.bias),
                      .aux = dtype_of(job.aux),
                      .backward = call.backward,
                      .amax = call.amax != nullptr,
                      .bias_grad = job.bias_grad != nullptr,
                      .device = ctx.device.type,
                      .threads = !on_cpu ? 0 : (ctx.threads > 0 ? ctx.threads : cpu::default_threads())};
  if (request.out_scheme != nullptr) {
    problem.out_scheme = gemm_view_of(*request.out_scheme);
  }
  if (request.are_groups) {
    problem.m = 0;
    for (const GemmJob& each : call.jobs) {
      problem.m += each.a.lines;
    }
  }
  return problem;
}

/// Null leaves it to the model.
std::shared_ptr<const Choice> choose(const Context& ctx, const GemmProblem& problem, std::string_view forced) {
  if (forced.empty()) {
    return find_record(ctx, problem);
  }
  Solution solution = Solution::parse(forced);
  backend::check_gemm_solution(ctx, problem, solution, true);
  return std::make_shared<Choice>(Choice{std::move(solution), Origin::kForced, "the call names it"});
}

}  // namespace

Scheme gemm_view_of(Scheme scheme) {
  scheme.scale_max = scheme.amax_floor = 0;
  scheme.rounding = Rounding::kNearest;
  scheme.four_over_six = FourOverSix::kOff;
  return scheme;
}

void run_gemm(const Context& ctx, const GemmCall& call, const GemmRequest& request) {
  std::shared_ptr<const Choice> choice;
  if (is_one_problem(call)) {
    const GemmProblem problem = describe(ctx, call, request);
    choice = choose(ctx, problem, request.forced);
    if (problem.m != 0 && problem.n != 0) {
      log_problem(problem);
    }
  }
  backend::gemm(ctx, call, choice ? &choice->solution : nullptr, !request.forced.empty());
}

tuning::Explanation explain_gemm(const Context& ctx, const GemmCall& call, const GemmRequest& request) {
  if (!is_one_problem(call)) {
    throw ShapeError("explain: the batch is empty, so nothing would run");
  }
  tuning::Explanation explanation{.problem = describe(ctx, call, request)};
  for (const Solution& solution : backend::gemm_solutions(ctx, call)) {
    explanation.candidates.push_back(solution.text());
  }
  const std::shared_ptr<const Choice> choice = choose(ctx, explanation.problem, request.forced);
  explanation.solution = choice ? choice->solution.text() : explanation.candidates[0];
  explanation.origin = choice ? choice->origin : Origin::kModel;
  explanation.reason =
      choice ? choice->reason
             : "no record has this problem on " + backend::device_name(ctx, ctx.device) +
                   (ctx.device.type == Device::Type::kCpu ? ", and the cost model expects it to be the fastest"
                                                          : ", and it is the default for these types and rows");
  return explanation;
}

}  // namespace nybble
