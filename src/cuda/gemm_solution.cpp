#include "cuda/gemm_solution.h"

#include <charconv>
#include <iomanip>

#include "cuda/few_tokens.h"
#include "nybble/cuda.h"
#include "nybble/names.h"

namespace nybble::cuda {
namespace {

constexpr std::string_view kNames[] = {"cublaslt", "scaled", "fragments", "lanes"};
constexpr std::string_view kParameters[] = {"version", "algorithm"};
constexpr int kDigitsPerWord = 16;

RouteOperand route_operand(const tuning::OperandType& x, bool is_b, Precision precision) {
  RouteOperand route{x.scheme ? &*x.scheme : nullptr, x.dtype, x.blocks_follow_sum, x.packed || x.transposed == is_b,
                     x.packed};
  route.precision = !x.scheme && x.dtype == DType::kFloat32 ? precision : Precision::kFloat32;
  return route;
}

}  // namespace

GpuSolution GpuSolution::of(const Solution& solution) {
  GpuSolution result{static_cast<GpuKernel>(find_name("solution", solution.name, kNames))};
  solution.check_parameters(std::span(kParameters).first(result.kernel == GpuKernel::kCublasLt ? 2 : 0));
  if (solution.parameters.empty()) {
    return result;
  }
  if (const Index version = solution.number("version", 0, INT32_MAX).value_or(0);
      static_cast<std::size_t>(version) != cublaslt_version()) {
    throw ValueError("the solution's algorithm is for cuBLASLt ", version, ", but this is ", cublaslt_version());
  }
  std::string_view digits = solution.find("algorithm").value_or("");
  bool is_valid = digits.size() == 2 * sizeof(LtAlgorithm);
  for (std::uint64_t& word : result.algorithm.emplace()) {
    const std::string_view piece = digits.substr(0, kDigitsPerWord);
    is_valid = is_valid && std::from_chars(piece.begin(), piece.end(), word, 16).ptr == piece.end();
    digits.remove_prefix(piece.size());
  }
  if (!is_valid) {
    throw ValueError("the solution's algorithm is not ", 2 * sizeof(LtAlgorithm), " hexadecimal digits");
  }
  return result;
}

Solution GpuSolution::solution() const {
  Solution solution{std::string(kNames[static_cast<int>(kernel)])};
  if (algorithm) {
    std::ostringstream digits;
    for (const std::uint64_t word : *algorithm) {
      digits << std::hex << std::setfill('0') << std::setw(kDigitsPerWord) << word;
    }
    solution.parameters = {{"version", std::to_string(cublaslt_version())}, {"algorithm", digits.str()}};
  }
  return solution;
}

void check_gemm_solution(const Context& ctx, const tuning::GemmProblem& problem, const Solution& solution,
                         bool /*is_forced*/) {
  const GpuKernel kernel = GpuSolution::of(solution).kernel;
  const RouteOperand a = route_operand(problem.a, false, problem.precision);
  const RouteOperand w = route_operand(problem.b, true, problem.precision);
  if (kernel == GpuKernel::kFragments || kernel == GpuKernel::kLanes) {
    if (!takes_few_tokens(kernel, a, w, problem.groups != 0 ? 0 : problem.m)) {
      throw ValueError("solution '", solution.name, "' does not support this problem: it is for a few rows of a, ",
                       "and a quantized b whose blocks and memory run along the sum");
    }
    return;
  }
  const bool is_scaled = kernel == GpuKernel::kScaled;
  const Route route = choose_route(a, w, {capability_of(ctx.device.index), cublaslt_version()},
                                   is_scaled ? NarrowCores::kNever : problem.narrow_cores);
  if (is_scaled != (route == Route::kScaledBFloat16)) {
    throw ValueError("solution '", solution.name, "' does not support this problem, whose route is ", name_of(route));
  }
}

const std::string& device_name(const Context& /*ctx*/, Device device) {
  static const auto* const names = [] {
    auto* made = new std::vector<std::string>;
    for (const GpuInfo& gpu : gpus()) {
      made->push_back(gpu.name + ", sm_" + std::to_string(gpu.capability));
    }
    return made;
  }();
  if (device.index < 0 || device.index >= std::ssize(*names)) {
    throw ValueError("device is ", device, ", but there are ", names->size(), " GPUs");
  }
  return (*names)[device.index];
}

}  // namespace nybble::cuda
