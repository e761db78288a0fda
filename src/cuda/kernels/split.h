// A split product is one deeper product: each term's parts follow the last term's along the sum.
#pragma once

#include "cuda/kernels/stack.h"
#include "nybble/numerics/split.h"

namespace nybble::cuda {

template <SplitConfig kConfig>
NYBBLE_DEVICE void split(const SplitConfig::Arguments& arguments) {
  constexpr auto kPrecision = static_cast<Precision>(kConfig.precision);
  const RunPlace place(arguments.out.first);
  if (place.matrix >= arguments.count) {
    return;
  }
  Run rest;
  load_run<kConfig.from_dtype>(arguments.x.at(place.matrix, kConfig.from_dtype), place.row, place.col, rest);
  const StackView terms{arguments.out.at(place.matrix, kConfig.to_dtype), arguments.term_stride};
  NYBBLE_UNROLL
  for (int part = 0; part < numerics::part_count(kPrecision); ++part) {
    Run values;
    NYBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      values[i] = kPrecision == Precision::kFloat32
                      ? rest[i]
                      : numerics::leading_part<numerics::has_tf32_parts(kPrecision)>(rest[i]);
      rest[i] -= values[i];
    }
    NYBBLE_UNROLL
    for (int term = 0; term < kConfig.terms; ++term) {
      if ((kConfig.parts >> (2 * term) & 3) == part) {
        store_run<kConfig.to_dtype>(terms.at(term, kConfig.to_dtype), place.row, place.col, values);
      }
    }
  }
}

}  // namespace nybble::cuda
