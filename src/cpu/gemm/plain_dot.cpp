// A few tokens times plain weights, which are read once, in place. Element `k` of a sum joins strand `k % kLanes`, and
// the strands are then added pairwise. Both kernels keep that order, so the weights' strides change no bit.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/plain_dot.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kAtOnce = kPlainDotLines;

struct Tokens {
  const float* first;
  Index stride;

  explicit Tokens(const DotJob& job)
      : first(pointer_cast<const float>(job.tokens)), stride(token_bytes(job.w.depth) / 4) {}
  [[nodiscard]] HWY_INLINE const float* at(Index token, Index k) const { return first + token * stride + k; }
};

template <Index kOuter, Index kInner, class Body>
HWY_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (Index i = 0; i < kOuter * kInner; ++i) {
    body(i / kInner, i % kInner);
  }
}

/// For weights that run along the sum: a strand in each lane. `strands[token * kLanes + i]` gets those of line `i`.
template <class T, Index kTokens, Index kLines = kLanes == 16 || kTokens < 3 ? kAtOnce : kAtOnce / 2>
HWY_INLINE void sum_along(const Matrix& w, Tokens tokens, F32s* HWY_RESTRICT strands) {
  const Index next = kLines * w.row_stride;
  for (Index first = 0; first < w.rows; first += kLines) {
    const T* lines[kLines];
    for (Index i = 0; i < kLines; ++i) {
      lines[i] = pointer_cast<const T>(w.at(std::min(first + i, w.rows - 1), 0));
    }
    F32s sums[kLines][kTokens];
    unrolled<kLines, kTokens>([&](Index i, Index t) NYBBLE_LAMBDA { sums[i][t] = hn::Zero(kF32); });
    const auto step = [&](Index k, Index count) NYBBLE_LAMBDA {
      F32s values;
      unrolled<kLines, kTokens>([&](Index i, Index t) NYBBLE_LAMBDA {
        values = t == 0 ? load_floats(lines[i] + k, count) : values;
        sums[i][t] = hn::MulAdd(values, hn::Load(kF32, tokens.at(t, k)), sums[i][t]);
      });
    };
    constexpr Index kCacheLine = 64 / sizeof(T);
    Index k = 0;
    for (; k + kCacheLine <= w.cols; k += kCacheLine) {
      unrolled<1, kLines>([&](Index, Index i) NYBBLE_LAMBDA { __builtin_prefetch(lines[i] + k + next, 0, 2); });
      unrolled<1, kCacheLine / kLanes>([&](Index, Index i) NYBBLE_LAMBDA { step(k + i * kLanes, kLanes); });
    }
    for (; k < w.cols; k += kLanes) {
      step(k, w.cols - k);
    }
    unrolled<kLines, kTokens>([&](Index i, Index t) NYBBLE_LAMBDA { strands[t * kLanes + first + i] = sums[i][t]; });
  }
}

template <class T, Index kTokens>
void multiply_along(const DotJob& job) {
  const Matrix& w = job.w.plain;
  const Index width = token_bytes(w.cols) / 4 / kChunk * kChunk;
  F32s strands[kTokens * kLanes];
  std::fill_n(strands, job.lines < kLanes ? kTokens * kLanes : 0, hn::Zero(kF32));
  for (Index line = 0; line < job.lines; line += kLanes) {
    const Matrix lines = w.slice(job.first_line + line, std::min(kLanes, job.lines - line));
    for (Index i = 0; i < lines.rows; i += kAtOnce) {
      Matrix few = lines.slice(i, std::min(kAtOnce, lines.rows - i));
      if (hwy::IsSame<T, float>() && w.col_stride != 1) {
        read_region(few, {0, 0, few.rows, few.cols}, pointer_cast<float>(job.scratch), width);
        few = {job.scratch, DType::kFloat32, few.rows, few.cols, width};
      }
      sum_along<T, kTokens>(few, Tokens(job), strands + i);
    }
    for (Index t = 0; t < kTokens; ++t) {
      hn::Store(sum_lanes(strands + t * kLanes), kF32, job.sums + line * kMostPlainDotRows + t * kLanes);
    }
  }
}

/// For weights that run across: a line in each lane. Adds `kRows` elements from `k` on to their strand of every line.
template <class T, Index kTokens, Index kRows>
HWY_INLINE void add_rows(const Matrix& w, Tokens tokens, Index k, F32s* HWY_RESTRICT strand) {
  const T* first = pointer_cast<const T>(w.at(0, k));
  const Index stride = kLanes * w.col_stride;
  const auto step = [&](Index line, Index count) NYBBLE_LAMBDA {
    F32s values;
    unrolled<kRows, kTokens>([&](Index r, Index t) NYBBLE_LAMBDA {
      values = t == 0 ? load_floats(first + r * stride + line, count) : values;
      strand[t] = hn::MulAdd(values, hn::Set(kF32, *tokens.at(t, k + r * kLanes)), strand[t]);
    });
    strand += kTokens;
  };
  constexpr Index kCacheLine = 64 / sizeof(T);
  Index line = 0;
  for (; line + kCacheLine <= w.rows; line += kCacheLine) {
    unrolled<1, kRows>([&](Index, Index r)
                           NYBBLE_LAMBDA { __builtin_prefetch(first + (r + kRows) * stride + line, 0, 2); });
    unrolled<1, kCacheLine / kLanes>([&](Index, Index i) NYBBLE_LAMBDA { step(line + i * kLanes, kLanes); });
  }
  for (; line < w.rows; line += kLanes) {
    step(line, w.rows - line);
  }
}

template <class T, Index kTokens>
void multiply_across(const DotJob& job) {
  const Matrix w = job.w.plain.slice(job.first_line, job.lines);
  const Index size = ceil_div(w.rows, kLanes) * kTokens;
  F32s* strands = pointer_cast<F32s>(job.scratch);
  std::fill_n(strands, kLanes * size, hn::Zero(kF32));
  // Short rows are read in their own order. Long ones go a strand at a time, which then stays in L1.
  constexpr Index kStep = kAtOnce * kLanes;
  const Index band = w.rows * kTokens <= 256 ? kStep : w.cols;
  for (Index top = 0; top < w.cols; top += band) {
    const Index end = std::min(top + band, w.cols);
    for (Index i = 0; i < kLanes; ++i) {
      Index k = top + i;
      for (; k + kStep - kLanes < end; k += kStep) {
        add_rows<T, kTokens, kAtOnce>(w, Tokens(job), k, strands + i * size);
      }
      for (; k < end; k += kLanes) {
        add_rows<T, kTokens, 1>(w, Tokens(job), k, strands + i * size);
      }
    }
  }
  for (Index i = 0; i < size; ++i) {
    F32s sums[kLanes];
    unrolled<1, kLanes>([&](Index, Index j) NYBBLE_LAMBDA { sums[j] = strands[j * size + i]; });
    unrolled<1, kLanes - 1>([&](Index, Index j) NYBBLE_LAMBDA {  // each sum takes the place of the oldest term
      sums[j] = hn::Add(sums[2 * j % kLanes], sums[(2 * j + 1) % kLanes]);
    });
    hn::Store(sums[kLanes - 2], kF32, job.sums + (i / kTokens * kMostPlainDotRows + i % kTokens) * kLanes);
  }
}

void multiply_plain_dots(const DotJob& job) {
  const bool is_across = job.w.runs_across_lines();
  const bool is_copied = !is_across && job.w.plain.col_stride != 1;
  with_element_type(is_copied ? DType::kFloat32 : job.w.plain.dtype, [&]<class T>(T*) HWY_ATTR {
    static constexpr MultiplyDots* kKernels[2][kMostPlainDotRows] = {
        {multiply_along<T, 1>, multiply_along<T, 2>, multiply_along<T, 3>, multiply_along<T, 4>},
        {multiply_across<T, 1>, multiply_across<T, 2>, multiply_across<T, 3>, multiply_across<T, 4>}};
    kKernels[is_across ? 1 : 0][job.token_count - 1](job);
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

MultiplyDots* multiply_plain_dots_kernel() { return NYBBLE_KERNEL(multiply_plain_dots); }

}  // namespace nybble::cpu
#endif
