// A few tokens times plain weights, which are read once, in place. Element `k` of a sum joins strand `k % kLanes`, and
// the strands are then added pairwise. Both kernels keep that order, so the weights' strides change no bit.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/plain_dot.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/lines-inl.h"
#include "cpu/gemm/stage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kAtOnce = kPlainDotLines;

/// With `kCuts`, the weights are cut into parts as they are read, and each part has its own form of each token.
template <Index kTokens, bool kCuts>
class Tokens {
 public:
  static constexpr Index kCount = kTokens;

  explicit Tokens(const DotJob& job)
      : first_(pointer_cast<const float>(job.tokens)),
        stride_(token_bytes(job.w.depth) / 4),
        precision_(job.w.precision),
        parts_(job.w.parts) {}

  /// Adds `weights` times each token to its sum. `read` gives a vector from the place of element `k`.
  template <class Read>
  HWY_INLINE void add_products(F32s weights, Index k, F32s* HWY_RESTRICT sums, const Read& read) const {
    const auto add = [&](F32s values, int part) NYBBLE_LAMBDA {
#pragma GCC unroll 4
      for (Index t = 0; t < kCount; ++t) {
        sums[t] = hn::MulAdd(values, read(first_ + (kCuts ? t * parts_ + part : t) * stride_ + k), sums[t]);
      }
    };
    kCuts ? for_each_part(weights, precision_, parts_, add) : add(weights, 0);
  }

 private:
  const float* first_;
  Index stride_;
  Precision precision_;
  int parts_;
};

template <Index kOuter, Index kInner, class Body>
HWY_INLINE void unrolled(const Body& body) {
#pragma GCC unroll 16
  for (Index i = 0; i < kOuter * kInner; ++i) {
    body(i / kInner, i % kInner);
  }
}

/// For weights that run along the sum: a strand in each lane. `strands[token * kLanes + i]` gets those of line `i`.
template <class T, class Few>
HWY_INLINE void sum_along(const Matrix& w, Few tokens, F32s* HWY_RESTRICT strands) {
  constexpr Index kTokens = Few::kCount;
  constexpr Index kLines = kLanes == 16 || kTokens < 3 ? kAtOnce : kAtOnce / 2;
  const Index next = kLines * w.row_stride;
  for (Index first = 0; first < w.rows; first += kLines) {
    const T* lines[kLines];
    for (Index i = 0; i < kLines; ++i) {
      lines[i] = pointer_cast<const T>(w.at(std::min(first + i, w.rows - 1), 0));
    }
    F32s sums[kLines][kTokens];
    unrolled<kLines, kTokens>([&](Index i, Index t) NYBBLE_LAMBDA { sums[i][t] = hn::Zero(kF32); });
    const auto step = [&](Index k, Index count) NYBBLE_LAMBDA {
      unrolled<1, kLines>([&](Index, Index i) NYBBLE_LAMBDA {
        tokens.add_products(load_floats(lines[i] + k, count), k, sums[i],
                            [](const float* token) NYBBLE_LAMBDA { return hn::Load(kF32, token); });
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

template <class T, class Few>
void multiply_along(const DotJob& job) {
  constexpr Index kTokens = Few::kCount;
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
      sum_along<T>(few, Few(job), strands + i);
    }
    for (Index t = 0; t < kTokens; ++t) {
      hn::Store(sum_lanes(strands + t * kLanes), kF32, job.sums + line * kMostPlainDotRows + t * kLanes);
    }
  }
}

/// For weights that run across: a line in each lane. Adds `kRows` elements from `k` on to their strand of every line.
template <class T, Index kRows, class Few>
HWY_INLINE void add_rows(const Matrix& w, Few tokens, Index k, F32s* HWY_RESTRICT strand) {
  const T* first = pointer_cast<const T>(w.at(0, k));
  const Index stride = kLanes * w.col_stride;
  const auto step = [&](Index line, Index count) NYBBLE_LAMBDA {
    unrolled<1, kRows>([&](Index, Index r) NYBBLE_LAMBDA {
      tokens.add_products(load_floats(first + r * stride + line, count), k + r * kLanes, strand,
                          [](const float* token) NYBBLE_LAMBDA { return hn::Set(kF32, *token); });
    });
    strand += Few::kCount;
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

template <class T, class Few>
void multiply_across(const DotJob& job) {
  constexpr Index kTokens = Few::kCount;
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
        add_rows<T, kAtOnce>(w, Few(job), k, strands + i * size);
      }
      for (; k < end; k += kLanes) {
        add_rows<T, 1>(w, Few(job), k, strands + i * size);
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

template <class T, bool kCuts>
void multiply_as(const DotJob& job) {
  static constexpr auto kKernels = []<Index... kIndex>(std::integer_sequence<Index, kIndex...>) {
    return std::array{std::array{multiply_along<T, Tokens<kIndex + 1, kCuts>>...},
                      std::array{multiply_across<T, Tokens<kIndex + 1, kCuts>>...}};
  }(std::make_integer_sequence<Index, kMostPlainDotRows>());
  kKernels[job.w.runs_across_lines() ? 1 : 0][job.token_count - 1](job);
}

void multiply_plain_dots(const DotJob& job) {
  if (job.w.precision != Precision::kFloat32) {
    multiply_as<float, true>(job);
    return;
  }
  const bool is_copied = !job.w.runs_across_lines() && job.w.plain.col_stride != 1;
  with_element_type(is_copied ? DType::kFloat32 : job.w.plain.dtype,
                    [&]<class T>(T*) HWY_ATTR { multiply_as<T, false>(job); });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

MultiplyDots* multiply_plain_dots_kernel() { return NYBBLE_KERNEL(multiply_plain_dots); }

}  // namespace nybble::cpu
#endif
