// Checks solutions, and races those that are right.
#include <cstring>

#include "tuning/workbench.h"

namespace nybble::tuning {
namespace {

constexpr int kRounds = 7;
constexpr double kTooSlow = 1.3;  // times the best, after two rounds
constexpr double kNoise = 0.02;

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[(values.size() - 1) / 2];
}

/// Wide enough for the coarsest rounding that the problem allows, and far below what a wrong sum gives.
double tolerance_of(const GemmProblem& problem) {
  const auto is_float32 = [](const OperandType& x) { return !x.scheme && x.dtype == DType::kFloat32; };
  const bool rounds = !is_float32(problem.a) || !is_float32(problem.b) || problem.out_dtype != DType::kFloat32 ||
                      problem.precision != Precision::kFloat32;
  return problem.out_scheme ? 0.3 : (rounds ? 0.03 : 1e-4);
}

bool have_same_bits(std::span<const Tensor> left, std::span<const Tensor> right) {
  return std::ranges::equal(left, right, [](const Tensor& x, const Tensor& y) {
    return x.nbytes() == 0 || std::memcmp(x.data, y.data, x.nbytes()) == 0;
  });
}

class Race {
 public:
  Race(const Context& ctx, const GemmProblem& problem, const BenchOptions& options)
      : options_(options), bench_(ctx, problem, options.rotating_bytes), explanation_(bench_.explain()) {
    // Packed operands make no stack, so the bench may have plain ones in their place.
    result_.problem = problem.a.packed || problem.b.packed ? problem : explanation_.problem;
  }

  [[nodiscard]] const Explanation& explanation() const { return explanation_; }

  BenchResult run(std::span<const std::string> solutions, bool needs_same_bits) {
    std::vector<Tensor> first;
    for (const std::string& solution : solutions) {
      beat();
      Timing& timing = result_.timings.emplace_back(Timing{solution});
      try {
        const std::vector<Tensor> outputs = bench_.outputs_of(solution);
        timing.error = bench_.error_of(outputs[0]);
        if (!(timing.error <= tolerance_of(result_.problem))) {
          timing.failure = "its result is wrong";
        } else if (needs_same_bits && !first.empty() && !have_same_bits(outputs, first)) {
          timing.failure = "it changes bits of the result";
        }
        first = first.empty() ? outputs : first;
      } catch (const ValueError& error) {
        timing.failure = error.what();
      }
    }
    time();
    return result_;
  }

 private:
  void beat() const {
    if (options_.heartbeat) {
      options_.heartbeat();
    }
  }

  void time() {
    std::vector<Timing>& timings = result_.timings;
    std::vector<std::vector<double>> samples(timings.size());
    double fastest = 0;
    for (int round = 0; round <= kRounds; ++round) {
      for (std::size_t i = 0; i < timings.size(); ++i) {
        Timing& timing = timings[i];
        if (!timing.failure.empty() || (round > 2 && i != 0 && timing.seconds > kTooSlow * fastest)) {
          continue;
        }
        beat();
        if (round == 0) {  // only sizes the others
          timing.seconds = bench_.time(timing.solution, 1);
        } else {
          const auto calls = static_cast<Index>(options_.seconds / kRounds / std::max(timing.seconds, 1e-7)) + 1;
          samples[i].push_back(bench_.time(timing.solution, calls));
          timing.seconds = median(samples[i]);
        }
      }
      const auto key = [&](const Timing& timing) {
        return std::pair(!timing.failure.empty(), timing.seconds * (&timing == timings.data() ? 1 - kNoise : 1));
      };
      result_.best = std::ranges::min_element(timings, {}, key) - timings.begin();
      fastest = timings[result_.best].seconds;
    }
  }

  const BenchOptions& options_;
  Workbench bench_;
  Explanation explanation_;
  BenchResult result_;
};

}  // namespace

BenchResult bench(const Context& ctx, const GemmProblem& problem, std::span<const std::string> solutions,
                  const BenchOptions& options) {
  Race race(ctx, problem, options);
  return race.run(solutions.empty() ? std::span(&race.explanation().solution, 1) : solutions, false);
}

BenchResult tune(const Context& ctx, const GemmProblem& problem, const BenchOptions& options) {
  Race race(ctx, problem, options);
  return race.run(race.explanation().candidates, ctx.device.type == Device::Type::kCpu);
}

}  // namespace nybble::tuning
