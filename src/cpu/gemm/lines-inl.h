// What the two kernels for few tokens share: the weights' lines on the way in, and the lanes' sums on the way out.
#if defined(NYBBLE_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_LINES_INL_H
#undef NYBBLE_LINES_INL_H
#else
#define NYBBLE_LINES_INL_H
#endif

#include "cpu/gemm/job.h"
#include "cpu/gemm/scales-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Lines as a kernel reads them: a run of bytes, and a float32 scale for each block.
class Lines {
 public:
  Lines(const GemmInput& w, std::byte* scratch)
      : q_(*w.q),  // NOLINT(bugprone-unchecked-optional-access)
        is_decoded_(w.in_values == Scaling::kAll),
        has_blocks_(!is_decoded_ && q_.col_shift != kWholeShift),
        scratch_(pointer_cast<float>(scratch)),
        scale_runs_(q_) {}

  [[nodiscard]] Format format() const { return q_.scheme.format; }
  [[nodiscard]] Index bytes() const { return is_decoded_ ? 4 * round_up(q_.cols, kLanes) : q_.row_bytes; }
  [[nodiscard]] int block_shift() const { return has_blocks_ ? q_.col_shift : kWholeShift; }

  [[nodiscard]] Index blocks() const { return has_blocks_ ? q_.scale_cols : 1; }
  /// How many to `prepare` at a time: an even number, whose scales stay in L1.
  [[nodiscard]] Index batch() const {
    return is_decoded_ ? 2 : std::clamp<Index>(kDotScales / 2 / blocks(), 1, kLanes / 2) * 2;
  }

  /// Not line by line, since a load that follows its store closely must wait for all earlier work.
  HWY_INLINE void prepare(Index first, Index count) {
    first_ = first;
    for (Index i = 0; is_decoded_ && i < count; ++i) {
      decode(first + i, scratch_ + i * token_bytes(q_.cols) / 4);
    }
    if (has_blocks_) {
      const Index start = q_.scale_index(first, 0);
      read_scales(start, q_.scale_index(first + count - 1, 0) + q_.scale_cols - start);
    }
  }

  [[nodiscard]] HWY_INLINE const u8* codes(Index line) const {
    return is_decoded_ ? pointer_cast<const u8>(scratch_) + (line - first_) * token_bytes(q_.cols)
                       : q_.codes_at(line, 0);
  }
  /// Whatever follows them is for other lines.
  [[nodiscard]] HWY_INLINE const float* scales(Index line) const {
    HWY_ALIGN static constexpr float kUnit[kLanes] = {1};
    return has_blocks_ ? scratch_ + q_.scale_index(line, 0) - q_.scale_index(first_, 0) : kUnit;
  }

 private:
  HWY_NOINLINE void decode(Index line, float* out) const {
    for (Index col = 0; col < q_.cols; col += kMaxDecodeWidth) {
      const Index cols = std::min(kMaxDecodeWidth, q_.cols - col);
      decode_region(q_, {line, col, 1, cols}, Scaling::kAll, out + col, round_up(cols, kChunk));
    }
  }

  HWY_NOINLINE void read_scales(Index first, Index count) const { scale_runs_.read(first, count, 1, scratch_); }

  const QuantizedMatrix& q_;
  bool is_decoded_;
  bool has_blocks_;
  float* scratch_;
  Index first_ = 0;
  ScaleRuns scale_runs_;
};

/// Lane i gets the sum of all lanes of vector i.
template <Index kCount = kLanes>
HWY_INLINE F32s sum_lanes(const F32s* vectors) {
  if constexpr (kCount == 1) {
    return *vectors;
  } else {
    const F32s low = sum_lanes<kCount / 2>(vectors);
    const F32s high = sum_lanes<kCount / 2>(vectors + kCount / 2);
    return hn::Add(hn::ConcatEven(kF32, high, low), hn::ConcatOdd(kF32, high, low));
  }
}

/// Runs a job. `multiply(lines, first, count, sums)` gives `sums[token * kLanes + i]` the lanes' sums of line `first +
/// i`.
template <class Multiply>
HWY_INLINE void multiply_batches(const DotJob& job, const Multiply& multiply) {
  Lines lines(job.w, job.scratch);
  const Index batch = lines.batch();
  F32s sums[kMostDotRows * kLanes];
  if (job.lines < kLanes) {
    std::fill_n(sums, job.token_count * kLanes, hn::Zero(kF32));
  }
  for (Index line = 0; line < job.lines; line += batch) {
    const Index count = std::min(batch, job.lines - line);
    lines.prepare(job.first_line + line, count);
    multiply(lines, job.first_line + line, count, sums + line);
  }
  for (Index token = 0; token < job.token_count; ++token) {
    hn::Store(sum_lanes(sums + token * kLanes), kF32, job.sums + token * kLanes);
  }
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
