// The Config and Arguments of the kernels around a product; see arguments.h.
#pragma once

#include "cuda/kernels/arguments.h"

namespace nybble::cuda {

/// Matrices that lie `stride` elements apart.
struct StackView {
  PlainView first;
  i64 stride;

  [[nodiscard]] NYBBLE_INLINE PlainView at(i64 index, int dtype) const {
    PlainView matrix = first;
    matrix.data = static_cast<u8*>(first.data) + index * stride * element_bytes(dtype);
    return matrix;
  }
};

/// Copies plain matrices into the type and padding that tensor cores want, once for each term of a split product.
struct SplitConfig {
  static constexpr const char* kKernel = "split";
  static constexpr const char* kType = "SplitConfig";
  int from_dtype;
  int to_dtype;
  int precision;  ///< nybble::Precision
  int terms;
  int parts;  ///< two bits for each term: which part it takes

  struct Arguments {
    StackView x;
    StackView out;    ///< of the first term
    i64 term_stride;  ///< in elements
    i64 count;
  };
};

/// The epilogue of MatmulOptions on float32 sums; or, with no `out_dtype`, just cuBLASLt's alpha and beta.
struct FinishConfig {
  static constexpr const char* kKernel = "finish";
  static constexpr const char* kType = "FinishConfig";
  int a_is_scaled;
  Encoding a;
  int w_is_scaled;
  Encoding w;
  int out_dtype;
  int alphas_dtype = kAbsent;
  int bias_dtype = kAbsent;
  int c_dtype = kAbsent;
  int aux_dtype = kAbsent;
  int activation = 0;  ///< nybble::Activation
  int backward = 0;
  int has_amax = 0;
  int keeps_float32 = 0;  ///< whether the result also replaces the sums, for a bias gradient

  struct Arguments {
    QuantizedView a;
    QuantizedView w;
    float alpha;
    float beta;
    StackView out;
    StackView sums;
    PlainView alphas;
    StackView bias;
    StackView c;
    StackView aux;
    u32* amax;
    i64 count;
  };
};

/// The same with a user's formula in place of the activation.
struct FinishFormulaConfig {
  static constexpr const char* kKernel = "finish_formula";
  static constexpr const char* kType = "FinishFormulaConfig";
  FinishConfig finish;

  using Arguments = FinishConfig::Arguments;
};

/// Where cuBLASLt finds beta, in floats after alpha. Both must be 16-byte aligned.
inline constexpr int kBetaOffset = 4;

}  // namespace nybble::cuda
