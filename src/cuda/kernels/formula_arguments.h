// The Config and Arguments of the kernel that runs a user's formula; see arguments.h.
#pragma once

#include "cuda/kernels/fused_arguments.h"
#include "nybble/numerics/formula.h"

namespace nybble::cuda {

/// The dimensions that rows can have.
inline constexpr int kMaxRowRank = 7;

struct FormulaInputConfig {
  int dtype;       ///< or kCodes
  int col_stride;  ///< 0, 1, or kAbsent for any other
  Encoding encoding;
};

struct FormulaInput {
  PlainView plain;           ///< its first row
  i64 strides[kMaxRowRank];  ///< of the dimensions of the rows
  QuantizedView q;
};

struct FormulaArguments {
  FormulaInput inputs[formula::kMaxInputs];
  i64 sizes[kMaxRowRank];
  i64 cols;
  i64 split;    ///< the column at which a second result starts
  int aligned;  ///< whether whole octets of contiguous inputs can be loaded at once, in every row
};

struct FormulaConfig {
  static constexpr const char* kKernel = "run_formula";
  static constexpr const char* kType = "FormulaConfig";
  int count;
  int results;
  int row_rank;
  FormulaInputConfig inputs[formula::kMaxInputs];
  ProduceConfig produce;  ///< says what becomes of the values

  struct Arguments {
    FormulaArguments source;
    ProduceConfig::Arguments produce;
  };
};

}  // namespace nybble::cuda
