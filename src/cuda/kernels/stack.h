// One thread for each run of a stack of matrices.
#pragma once

#include "cuda/kernels/gemm_arguments.h"
#include "cuda/kernels/memory.h"

namespace nybble::cuda {

struct RunPlace {
  NYBBLE_DEVICE explicit RunPlace(const PlainView& shape) {
    const i64 runs = (shape.cols + kRun - 1) / kRun;
    const i64 rows = global_thread_index() / runs;
    col = (global_thread_index() - rows * runs) * kRun;
    matrix = rows < shape.rows ? 0 : rows / shape.rows;
    row = rows - matrix * shape.rows;
  }

  i64 matrix;  ///< past the stack for the spare threads of the last block
  i64 row;
  i64 col;
};

}  // namespace nybble::cuda
