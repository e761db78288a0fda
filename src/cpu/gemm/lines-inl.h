// What the two kernels for few tokens share: the weights' lines on the way in, and the lanes' sums on the way out.
#if defined(NYBBLE_LINES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_LINES_INL_H
#undef NYBBLE_LINES_INL_H
#else
#define NYBBLE_LINES_INL_H
#endif

#include "cpu/gemm/job.h"
#include "cpu/simd/decode-inl.h"
#include "cpu/simd/pairs-inl.h"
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
        scale_decoder_(q_.scheme.scale_format == Format::kE4M3Fnuz ? Format::kE4M3Fnuz : Format::kE4M3) {}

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
      read_scales(q_.scales + start * (q_.scheme.scale_format ? 1 : 4),
                  q_.scale_index(first + count - 1, 0) + q_.scale_cols - start, scratch_);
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

  HWY_NOINLINE void read_scales(const std::byte* stored, Index count, float* HWY_RESTRICT out) const {
    const u8* codes = pointer_cast<const u8>(stored);
    if (!q_.scheme.scale_format) {
      read_run(pointer_cast<const float>(stored), count, out, count);
    } else if (q_.scheme.scale_format == Format::kE8M0) {
      for (Index i = 0; i < count; i += kLanes) {
        __builtin_prefetch(codes + i + 4096);
        const auto bytes =
            i + kLanes <= count ? hn::LoadU(kQuarterU8, codes + i) : hn::LoadN(kQuarterU8, codes + i, count - i);
        // Code 0 is half the smallest normal number, and 255 a NaN.
        const U32s bits = hn::Max(hn::ShiftLeft<23>(hn::PromoteTo(kU32, bytes)), hn::Set(kU32, 0x00400000));
        const auto is_nan = hn::Eq(bits, hn::Set(kU32, numerics::kInfBits));
        hn::Store(hn::IfThenElse(is_nan, hn::Set(kU32, numerics::kNanBits), bits), kU32, pointer_cast<u32>(out + i));
      }
    } else {
      const F32s bias_factor = hn::Set(kF32, scale_decoder_.bias_factor());
      for (Index i = 0; i < count; i += 2 * kLanes) {
        __builtin_prefetch(codes + i + 4096);
        F32s low;
        F32s high;
        scale_decoder_(
            i + 2 * kLanes <= count ? hn::LoadU(kHalfU8, codes + i) : hn::LoadN(kHalfU8, codes + i, count - i), low,
            high);
        hn::Store(hn::Mul(low, bias_factor), kF32, out + i);
        hn::Store(hn::Mul(high, bias_factor), kF32, out + i + kLanes);
      }
    }
  }

  const QuantizedMatrix& q_;
  bool is_decoded_;
  bool has_blocks_;
  float* scratch_;
  Index first_ = 0;
  VectorDecoder scale_decoder_;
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
  F32s sums[kTokensPerDotJob * kLanes];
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
