// Matrix products as back ends take them: checked, two-dimensional, and in the form `a @ w.T`.
#pragma once

#include "core/dispatch.h"
#include "core/matrix.h"
#include "core/solution.h"
#include "nybble/tuning.h"

namespace nybble {

struct Formula;

/// `lines` lines of `depth` elements to sum over.
struct GemmOperand {
  Index lines = 0;
  Index depth = 0;
  Matrix plain;  ///< in that orientation, unless `q` is set
  const QuantizedTensor* q = nullptr;
  Index part = 0;  ///< of `q`, as in `matrix_of`
  Index parts = 1;
  bool transposed = false;  ///< whether the rows of `q` run across the lines

  /// Whether neighbours in memory belong to neighbouring lines.
  [[nodiscard]] bool runs_across_lines() const {
    return q != nullptr ? transposed : plain.col_stride != 1 && plain.row_stride == 1;
  }
};

/// Both operands have had a Hadamard transform along the summed dimension, or neither has had one at all. `c` and a
/// read `aux` may be `out`; otherwise outputs overlap nothing.
struct GemmJob {
  GemmOperand a;
  GemmOperand w;
  Matrix out;
  std::optional<Matrix> c;
  std::optional<Matrix> bias;  ///< one row
  std::optional<Matrix> aux;
  float* bias_grad = nullptr;
  Index first_row = 0;  ///< in a quantized output
};

/// What the jobs of a call share; see MatmulOptions.
struct GemmCall {
  std::span<const GemmJob> jobs;
  float alpha = 1;
  std::optional<Matrix> alphas;  ///< one row
  float beta = 1;
  Activation activation = Activation::kIdentity;
  const Formula* formula = nullptr;  ///< stands in for `activation`: of `z`, or if `backward` of `aux` and `z`
  bool backward = false;
  float* amax = nullptr;
  Precision precision = Precision::kFloat32;
  NarrowCores narrow_cores = NarrowCores::kAuto;
  /// Stands in for every job's `out`, if `gemm_can_quantize` says so.
  const QuantizedTensor* quantized = nullptr;
  const QuantizeOptions* quantize_options = nullptr;

  [[nodiscard]] bool has_alpha() const { return alpha != 1 || alphas; }
  /// Whether all that follows a job's sums is a bias and `c`.
  [[nodiscard]] bool is_linear(const GemmJob& job) const {
    return !has_alpha() && activation == Activation::kIdentity && formula == nullptr && !job.aux && amax == nullptr &&
           job.bias_grad == nullptr;
  }
  [[nodiscard]] bool narrows(const GemmOperand& x) const {
    return precision != Precision::kFloat32 && x.q == nullptr && x.plain.dtype == DType::kFloat32;
  }
};

/// With no solution, the cost model picks one. A solution has passed `check_gemm_solution`.
NYBBLE_BACKEND_FUNCTION(void, gemm, const GemmCall& call, const Solution* solution, bool is_forced);
NYBBLE_BACKEND_FUNCTION(bool, gemm_can_quantize, const QuantizedTensor& out, const QuantizeOptions& options);
/// The candidates for tuning, with the model's choice first.
NYBBLE_BACKEND_FUNCTION(std::vector<Solution>, gemm_solutions, const GemmCall& call);
/// Throws ValueError, with the reason, unless the solution exists and supports the problem.
NYBBLE_BACKEND_FUNCTION(void, check_gemm_solution, const tuning::GemmProblem& problem, const Solution& solution,
                        bool is_forced);
/// Records hold for devices of the same name.
NYBBLE_BACKEND_FUNCTION(const std::string&, device_name, Device device);

}  // namespace nybble
