// One cuBLASLt product, in nybble's row-major terms: out = a @ w.T.
#pragma once

#include <compare>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/queue.h"

namespace nybble::cuda {

// NOLINTBEGIN(readability-identifier-naming,performance-enum-size): these are CUDA's names and widths.
enum DataType : int {
  CUDA_R_32F = 0,
  CUDA_R_16F = 2,
  CUDA_R_16BF = 14,
  CUDA_R_8F_E4M3 = 28,
  CUDA_R_8F_E5M2 = 29,
  CUDA_R_4F_E2M1 = 33,
};

enum ScaleMode : int {
  CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F = 0,
  CUBLASLT_MATMUL_MATRIX_SCALE_VEC16_UE4M3 = 1,
  CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0 = 2,
  CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F = 3,
  CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F = 4,
  CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F = 5,
};
// NOLINTEND(readability-identifier-naming,performance-enum-size)

inline DataType type_of(DType dtype) {
  return dtype == DType::kFloat32 ? CUDA_R_32F : (dtype == DType::kBFloat16 ? CUDA_R_16BF : CUDA_R_16F);
}

inline constexpr Index kLongestLine = Index{1} << 28;  // cuBLASLt is wrong from a leading dimension of 2^31 bytes

/// All that the choice of a kernel depends on. Every pointer and leading dimension is a multiple of 16 bytes.
struct LtProblem {
  struct Side {
    DataType type = CUDA_R_32F;
    Index lines = 0;
    Index leading = 0;  ///< in elements
    Index stride = 0;   ///< between the matrices of a batch
    bool sum_is_contiguous = true;
    bool scaled = false;
    ScaleMode mode = CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;

    auto operator<=>(const Side&) const = default;
  };

  Side a;
  Side w;
  Index depth = 0;
  Index batch = 1;
  bool is_tf32 = false;
  DataType out_type = CUDA_R_32F;
  Index out_leading = 0;
  Index out_stride = 0;
  bool has_bias = false;  ///< of the output's type, which is then 16-bit
  bool has_gelu = false;  ///< in its tanh form
  bool alpha_on_device = false;

  auto operator<=>(const LtProblem&) const = default;
};

struct LtPointers {
  const void* a;
  const void* a_scales;
  const void* w;
  const void* w_scales;
  const void* bias;
  const float* alpha;  ///< with beta at kBetaOffset
  const void* c;       ///< laid out as `out` is
  void* out;
};

class LtKernel;

/// cublasLtMatmulAlgo_t, which holds for one version of the library.
using LtAlgorithm = std::array<std::uint64_t, 8>;

/// The kernel with `algorithm`, or else the heuristic's, or null if there is none. The answer is cached.
std::shared_ptr<LtKernel> find_lt_kernel(const Queue& queue, const LtProblem& problem,
                                         const std::optional<LtAlgorithm>& algorithm);
/// The heuristic's ranking. Those that split the sum keep its parts in float32, and add them in a fixed order.
std::vector<LtAlgorithm> suggest_lt_algorithms(const Queue& queue, const LtProblem& problem);
/// Returns false if cuBLASLt refuses the kernel after all. It is then not offered again.
bool run_lt_kernel(const Queue& queue, LtKernel& kernel, const LtPointers& pointers);

/// Both throw DeviceError if cuBLASLt is missing.
std::size_t cublaslt_version();
const std::string& cublaslt_path();

}  // namespace nybble::cuda
