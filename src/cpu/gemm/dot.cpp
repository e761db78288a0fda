// A few tokens times quantized weights, which are read once, in place. Lanes run along the sum: codes are decoded in
// registers, and block scales multiply the partial sum of each lane.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/dot.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/lookup-inl.h"
#include "cpu/simd/read-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

constexpr Index kTokensPerPass = 4;

/// Stands in for a lookup where there is none: each line is first decoded to float32, with all its scales.
struct Decoded {
  static constexpr Index kVectors = 1;

  explicit Decoded(Format /*format*/) {}
  HWY_INLINE void operator()(U8s bytes, U32s* out) const { *out = hn::BitCast(kU32, bytes); }
};

/// How one vector of a line meets the tokens, which are `Token`s in the lookup's order.
template <class LookupType, class Token>
struct Step {
  using Lookup = LookupType;
  using Element = Token;
  static constexpr bool kIsDecoded = hwy::IsSame<Lookup, Decoded>();
  static constexpr bool kWidens = !kIsDecoded && hwy::IsSame<Token, float>();
  static constexpr Index kVectors = Lookup::kVectors * (kWidens ? 2 : 1);
  static constexpr Index kElements = kVectors * kVectorBytes / static_cast<Index>(sizeof(Token));

  static constexpr std::array<u32, kElements> order() {
    std::array<u32, kElements> sources{};
    for (Index i = 0; i < kElements; ++i) {
      if constexpr (kIsDecoded) {
        sources[i] = i;
      } else {
        const Index place = i % (2 * kLanes);
        sources[i] = Lookup::source(i / (2 * kLanes), kWidens ? place % kLanes * 2 + place / kLanes : place);
      }
    }
    return sources;
  }

  static HWY_INLINE U32s vector(const U32s* values, Index i) {
    if constexpr (kWidens) {
      return i % 2 == 0 ? hn::ShiftLeft<16>(values[i / 2]) : hn::And(values[i / 2], hn::Set(kU32, 0xFFFF0000));
    }
    return values[i];
  }

  static HWY_INLINE F32s add_products(U32s token, U32s w, F32s sum) {
    return std::conditional_t<sizeof(Token) == 2, BFloat16Family, Float32Family>::add_products(token, w, sum);
  }
};

template <class Body>
HWY_INLINE void with_step(const GemmInput& w, Family family, const Body& body) {
  if (w.in_values == Scaling::kAll) {
    body(Step<Decoded, float>());
    return;
  }
#if HWY_TARGET == HWY_AVX3_ZEN4
  const bool is_packed = w.q->is_packed();  // NOLINT(bugprone-unchecked-optional-access)
  if (family == Family::kBFloat16) {
    is_packed ? body(Step<NibbleLookup, BFloat16>()) : body(Step<ByteLookup, BFloat16>());
  } else {
    is_packed ? body(Step<NibbleLookup, float>()) : body(Step<ByteLookup, float>());
  }
#else
  static_cast<void>(family);
  body(Step<NibbleLookup, float>());
#endif
}

/// One step of a token. Narrowing it is exact.
template <class S>
HWY_INLINE void reorder(const float* values, typename S::Element* out) {
  HWY_ALIGN static constexpr std::array kOrder = S::order();
  for (Index i = 0; i < S::kElements; i += kLanes) {
    const U32s sources = hn::Load(kU32, &kOrder[i]);
    const auto lanes = hn::IndicesFromVec(kU32, hn::And(sources, hn::Set(kU32, kLanes - 1)));
    U32s ordered = hn::Zero(kU32);
    for (u32 from = kOrder[i] / kLanes; from <= kOrder[i + kLanes - 1] / kLanes; ++from) {
      const U32s found = hn::TableLookupLanes(hn::Load(kU32, pointer_cast<const u32>(values) + from * kLanes), lanes);
      ordered = hn::IfThenElse(hn::Eq(hn::ShiftRight<kLaneBits>(sources), hn::Set(kU32, from)), found, ordered);
    }
    if constexpr (sizeof(*out) == 2) {
      hn::Store(hn::TruncateTo(kHalfU16, hn::ShiftRight<16>(ordered)), kHalfU16, pointer_cast<u16>(out + i));
    } else {
      hn::Store(ordered, kU32, pointer_cast<u32>(out + i));
    }
  }
}

template <class S>
void order_token_for(const GemmInput& a, Index row, std::byte* out) {
  HWY_ALIGN float values[kMaxDecodeWidth];
  for (Index col = 0; col < a.depth; col += kMaxDecodeWidth) {
    const Region region{row, col, 1, std::min(kMaxDecodeWidth, a.depth - col)};
    const Index width = round_up(region.cols, 128);
    a.q ? decode_region(*a.q, region, a.in_values, values, width) : read_region(a.plain, region, values, width);
    for (Index i = 0; a.precision != Precision::kFloat32 && i < width; ++i) {
      values[i] = a.precision == Precision::kTf32 ? numerics::leading_part<true>(values[i])
                                                  : numerics::leading_part<false>(values[i]);
    }
    for (Index step = 0; step < width; step += S::kElements) {
      reorder<S>(values + step, pointer_cast<typename S::Element>(out) + col + step);
    }
  }
}

void order_token(const GemmInput& a, Index row, const GemmInput& w, Family family, std::byte* token) {
  with_step(w, family, [&]<class S>(S) HWY_ATTR { order_token_for<S>(a, row, token); });
}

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

/// `sums[token * kLanes + i]` gets the lanes' sums of line `first + i`.
template <class S, Index kTokens>
HWY_NOINLINE void multiply_lines(const Lines& lines, Index first, Index count, const std::byte* tokens, Index stride,
                                 F32s* HWY_RESTRICT sums) {
  // Two lines share each load of a token, where that is what would be scarce.
  constexpr Index kRows = kTokens > 1 && kLanes == 16 ? 2 : 1;
  const typename S::Lookup lookup(lines.format());
  const Index bytes = lines.bytes();
  const Index distance = S::kIsDecoded ? 0 : (kRows - 1) * bytes + kDotLookahead;
  const int shift = lines.block_shift();
  const U32s blocks =
      hn::ShiftRightSame(hn::Mul(hn::Iota(kU32, 0), hn::Set(kU32, S::kElements / kLanes)), std::min(shift, 31));
  const auto lane_blocks = hn::IndicesFromVec(kF32, blocks);
  const Index blocks_left = lines.blocks() - (bytes / kVectorBytes * S::kElements >> shift);
  const auto in_last_step = hn::RebindMask(kF32, hn::Lt(blocks, hn::Set(kU32, blocks_left)));
  for (Index i = 0; i < count; i += kRows) {
    const u8* codes[kRows];
    const float* scales[kRows];
    F32s totals[kRows][kTokens];
    for (Index r = 0; r < kRows; ++r) {
      codes[r] = lines.codes(first + std::min(i + r, count - 1));
      scales[r] = lines.scales(first + std::min(i + r, count - 1));
      std::fill_n(totals[r], kTokens, hn::Zero(kF32));
    }
    const std::byte* token = tokens;
    Index element = 0;
    const auto step = [&](Index byte, bool is_last) NYBBLE_LAMBDA {
      U32s values[kRows][S::Lookup::kVectors];
      F32s factors[kRows];
#pragma GCC unroll 2
      for (Index r = 0; r < kRows; ++r) {
        __builtin_prefetch(codes[r] + byte + distance);
        lookup(is_last ? hn::LoadN(kU8, codes[r] + byte, bytes - byte) : hn::LoadU(kU8, codes[r] + byte), values[r]);
        factors[r] = hn::TableLookupLanes(hn::LoadU(kF32, scales[r] + (element >> shift)), lane_blocks);
        factors[r] = is_last ? hn::IfThenElseZero(in_last_step, factors[r]) : factors[r];
      }
#pragma GCC unroll 4
      for (Index t = 0; t < kTokens; ++t) {
        F32s partial[kRows];
#pragma GCC unroll 8
        for (Index v = 0; v < S::kVectors; ++v) {
          const U32s x = hn::Load(kU32, pointer_cast<const u32>(token + t * stride + v * kVectorBytes));
#pragma GCC unroll 2
          for (Index r = 0; r < kRows; ++r) {
            partial[r] = S::add_products(x, S::vector(values[r], v), v == 0 ? hn::Zero(kF32) : partial[r]);
          }
        }
#pragma GCC unroll 2
        for (Index r = 0; r < kRows; ++r) {
          totals[r][t] = hn::MulAdd(partial[r], factors[r], totals[r][t]);
        }
      }
      token += S::kVectors * kVectorBytes;
      element += S::kElements;
    };
    Index byte = 0;
    for (; byte + kVectorBytes <= bytes; byte += kVectorBytes) {
      step(byte, false);
    }
    if (byte < bytes) {
      step(byte, true);
    }
#pragma GCC unroll 8
    for (Index j = 0; j < kRows * kTokens; ++j) {
      sums[j / kRows * kLanes + i + j % kRows] = totals[j % kRows][j / kRows];
    }
  }
}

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

void multiply_dots(const DotJob& job) {
  Lines lines(job.w, job.scratch);
  const Index stride = token_bytes(job.w.depth);
  const Index batch = lines.batch();
  F32s sums[kMostDotTokens * kLanes];
  if (job.lines < kLanes) {
    std::fill_n(sums, job.token_count * kLanes, hn::Zero(kF32));
  }
  with_step(job.w, job.family, [&]<class S>(S) HWY_ATTR {
    static constexpr std::array kKernels = {multiply_lines<S, 1>, multiply_lines<S, 2>, multiply_lines<S, 3>,
                                            multiply_lines<S, 4>};
    for (Index line = 0; line < job.lines; line += batch) {
      const Index count = std::min(batch, job.lines - line);
      lines.prepare(job.first_line + line, count);
      for (Index token = 0; token < job.token_count; token += kTokensPerPass) {
        kKernels[std::min(kTokensPerPass, job.token_count - token) - 1](
            lines, job.first_line + line, count, job.tokens + token * stride, stride, sums + token * kLanes + line);
      }
    }
  });
  for (Index token = 0; token < job.token_count; ++token) {
    hn::Store(sum_lanes(sums + token * kLanes), kF32, job.sums + token * kLanes);
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

OrderToken* order_token_kernel() { return NYBBLE_KERNEL(order_token); }
MultiplyDots* multiply_dots_kernel() { return NYBBLE_KERNEL(multiply_dots); }

}  // namespace nybble::cpu
#endif
