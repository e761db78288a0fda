// Tokens of integers times E2M1 weights, which are read once, in place. Each lane sums one block of a line, so block
// scales are a vector as they lie in memory, and decoded weights never leave the registers.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/integer_dot.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/families-inl.h"
#include "cpu/gemm/lines-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Lines that share each load of a token.
constexpr Index kRows = kLanes == 16 ? 2 : 1;
constexpr Index kTokensAtOnce = kLanes == 16 ? 4 : 2;
constexpr u8 kOffset = 12;
/// A step takes so many elements of each line: 4 vectors of codes, which become 8 of integers.
constexpr Index kStepElements = 32 * kLanes;

/// A block for each lane. Vector `2i` has the even elements of each block's `i`th eight, and `2i + 1` the odd ones.
/// In a token, two more follow: where each sum starts, and its origin.
template <Index kBlock>
struct Run {
  static constexpr Index kVectors = kBlock / 4;
  static constexpr Index kElements = kBlock * kLanes;
  static constexpr Index kPerStep = kStepElements / kElements;
  static constexpr Index kStart = kVectors * kLanes;
  static constexpr Index kOrigin = kStart + kLanes;
  static constexpr Index kTokenWords = kOrigin + kLanes;
  static constexpr Index kStepWords = kPerStep * kTokenWords;
};

/// Vector `i` gets the words whose index is `i` modulo `kCount`.
template <Index kCount>
HWY_INLINE void deinterleave(U32s* vectors) {
#pragma GCC unroll 3
  for (Index done = 1; done < kCount; done *= 2) {
    U32s dealt[kCount];
#pragma GCC unroll 4
    for (Index i = 0; i < kCount / 2; ++i) {
      dealt[i] = hn::ConcatEven(kU32, vectors[2 * i + 1], vectors[2 * i]);
      dealt[i + kCount / 2] = hn::ConcatOdd(kU32, vectors[2 * i + 1], vectors[2 * i]);
    }
#pragma GCC unroll 8
    for (Index i = 0; i < kCount; ++i) {
      vectors[i] = dealt[i];
    }
  }
}

/// The tokens take turns, a step each, so that the kernel finds them at constant offsets.
template <Index kBlock>
void order_token_for(const QuantizedMatrix& q, Index row, std::byte* tokens) {
  using R = Run<kBlock>;
  HWY_ALIGN static constexpr u8 kEvenThenOdd[16] = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
  const U8s offset = hn::Set(kU8, kOffset);
  const u8* codes = q.codes_at(row, 0);
  const ScaleReader reader(q);
  u32* own = pointer_cast<u32>(tokens) + row * R::kStepWords;
  for (Index first = 0; first < round_up(q.cols, kStepElements); first += R::kElements) {
    u32* out =
        own + first / kStepElements * q.rows * R::kStepWords + first / R::kElements % R::kPerStep * R::kTokenWords;
    U32s integers[R::kVectors];
    for (Index i = 0; i < R::kVectors; ++i) {
      const Index col = first + i * kChunk;
      const U8s bytes = q.is_packed() ? Int8Family::e2m1_plus<0>(load_codes<true>(codes, col, q.cols - col))
                                      : load_codes<false>(codes, col, q.cols - col);
      integers[i] = hn::BitCast(kU32, hn::TableLookupBytes(bytes, hn::LoadDup128(kU8, kEvenThenOdd)));
    }
    deinterleave<R::kVectors>(integers);
    I32s excess = hn::Zero(kI32);
    for (Index i = 0; i < R::kVectors; ++i) {
      hn::Store(integers[i], kU32, out + i * kLanes);
      excess = Int8Family::add_products(hn::BitCast(kU32, offset), integers[i], excess);
    }
    HWY_ALIGN float scales[kLanes];
    for (Index lane = 0; lane < kLanes; ++lane) {
      scales[lane] = reader[q.scale_index(row, std::min(first + lane * kBlock, q.cols - 1))];
    }
    const F32s units = hn::Set(kF32, Int8Family::unit(q.scheme.format) * Int8Family::unit(Format::kE2M1));
    const U32s origins = hn::BitCast(kU32, hn::Mul(hn::Load(kF32, scales), Int8Family::origin(units)));
    hn::Store(hn::Sub(origins, hn::BitCast(kU32, excess)), kU32, out + R::kStart);
    hn::Store(origins, kU32, out + R::kOrigin);
  }
}

void order_token(const GemmInput& a, Index row, const GemmInput& w, Family /*family*/, std::byte* tokens) {
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access)
  (w.q->col_shift == 4 ? order_token_for<16> : order_token_for<32>)(*a.q, row, tokens);
}

/// One step of `kRows` lines, in registers.
template <Index kBlock>
class Weights {
 public:
  using R = Run<kBlock>;

  /// `bytes` and `blocks` count what is left of the line.
  template <bool kIsWhole>
  HWY_INLINE void read(Index row, const u8* codes, Index bytes, const float* scales, Index blocks) {
#pragma GCC unroll 2
    for (Index run = 0; run < R::kPerStep; ++run) {
      U32s eights[R::kVectors / 2];
#pragma GCC unroll 4
      for (Index i = 0; i < R::kVectors / 2; ++i) {
        const Index byte = run * R::kElements / 2 + i * kVectorBytes;
        eights[i] =
            hn::BitCast(kU32, kIsWhole ? hn::LoadU(kU8, codes + byte) : load_codes<false>(codes, byte, bytes - byte));
      }
      deinterleave<R::kVectors / 2>(eights);
#pragma GCC unroll 8
      for (Index i = 0; i < R::kVectors; ++i) {
        const U32s shifted = i % 2 == 0 ? eights[i / 2] : hn::ShiftRight<4>(eights[i / 2]);
        const U8s nibbles = hn::And(hn::BitCast(kU8, shifted), hn::Set(kU8, 15));
        integers_[row][run][i] = hn::BitCast(kU32, Int8Family::e2m1_plus<kOffset>(nibbles));
      }
      scales_[row][run] =
          kIsWhole ? hn::LoadU(kF32, scales + run * kLanes) : load_floats(scales + run * kLanes, blocks - run * kLanes);
    }
  }

  /// `sums[token * kLanes + row]` is the same of `before`, plus this step's.
  template <Index kTokens>
  HWY_INLINE void multiply(const u32* tokens, const F32s* before, F32s* sums) const {
    const auto for_each = [](const auto& body) NYBBLE_LAMBDA {
#pragma GCC unroll 8
      for (Index i = 0; i < kTokens * kRows; ++i) {
        body(i / kRows, i % kRows);
      }
    };
#pragma GCC unroll 2
    for (Index run = 0; run < R::kPerStep; ++run, tokens += R::kTokenWords) {
      const auto load = [&](Index t, Index word)
                            NYBBLE_LAMBDA { return hn::Load(kU32, tokens + t * R::kStepWords + word); };
      I32s partial[kTokens][kRows];
      for_each([&](Index t, Index r) NYBBLE_LAMBDA { partial[t][r] = hn::BitCast(kI32, load(t, R::kStart)); });
#pragma GCC unroll 8
      for (Index i = 0; i < R::kVectors; ++i) {
        for_each([&](Index t, Index r) NYBBLE_LAMBDA {
          partial[t][r] = Int8Family::add_products(integers_[r][run][i], load(t, i * kLanes), partial[t][r]);
        });
      }
      F32s totals[kTokens][kRows];
      for_each([&](Index t, Index r) NYBBLE_LAMBDA {
        const F32s sum = Int8Family::above(hn::BitCast(kF32, load(t, R::kOrigin)), partial[t][r]);
        totals[t][r] = hn::MulAdd(sum, scales_[r][run], run == 0 ? before[t * kLanes + r] : sums[t * kLanes + r]);
      });
      for_each([&](Index t, Index r) NYBBLE_LAMBDA { sums[t * kLanes + r] = totals[t][r]; });
    }
  }

 private:
  U32s integers_[kRows][R::kPerStep][R::kVectors];
  F32s scales_[kRows][R::kPerStep];
};

/// Goes through all the lines a step at a time, so that little of each token need be in L1.
template <Index kBlock>
HWY_NOINLINE void multiply_lines(const Lines& lines, Index first, Index count, const DotJob& job, F32s* sums) {
  using R = Run<kBlock>;
  constexpr Index kStepBytes = kStepElements / 2;
  HWY_ALIGN static constexpr float kZeros[kTokensAtOnce * kLanes * kLanes] = {};
  const u8* first_codes[kLanes];
  const float* first_scales[kLanes];
  for (Index i = 0; i < round_up(count, kRows); ++i) {
    first_codes[i] = lines.codes(first + std::min(i, count - 1));
    first_scales[i] = lines.scales(first + std::min(i, count - 1));
  }
  const Index token_count = job.token_count;
  const Index bytes = lines.bytes();
  const Index blocks = lines.blocks();
  const u8* ahead = lines.codes(first) + std::max(count * bytes, kDotLookahead);
  const u32* tokens = pointer_cast<const u32>(job.tokens);
  for (Index byte = 0, block = 0; byte < bytes;
       byte += kStepBytes, block += R::kPerStep * kLanes, tokens += token_count * R::kStepWords) {
    for (Index i = 0; i < count; i += kRows) {
      Weights<kBlock> weights;
#pragma GCC unroll 2
      for (Index r = 0; r < kRows; ++r) {
        const u8* codes = first_codes[i + r] + byte;
        const float* scales = first_scales[i + r] + block;
        if (HWY_LIKELY(byte + kStepBytes <= bytes)) {
          weights.template read<true>(r, codes, bytes - byte, scales, blocks - block);
        } else {
          weights.template read<false>(r, codes, bytes - byte, scales, blocks - block);
        }
      }
#pragma GCC unroll 8
      for (Index fetched = 0; fetched < kRows * kStepBytes; fetched += 64) {
        __builtin_prefetch(ahead + fetched, 0, 2);
      }
      ahead += kRows * std::min(kStepBytes, bytes - byte);
      const auto multiply = [&]<Index kTokens>(Index t) NYBBLE_LAMBDA {
        F32s* own = sums + t * kLanes + i;
        weights.template multiply<kTokens>(tokens + t * R::kStepWords,
                                           byte == 0 ? pointer_cast<const F32s>(kZeros) : own, own);
      };
      Index t = 0;
      for (; t + kTokensAtOnce <= token_count; t += kTokensAtOnce) {
        multiply.template operator()<kTokensAtOnce>(t);
      }
      for (; t < token_count; ++t) {
        multiply.template operator()<1>(t);
      }
    }
  }
}

void multiply_dots([[maybe_unused]] const DotJob& job) {
  if constexpr (kHasInt8) {
    multiply_batches(job, [&](const Lines& lines, Index first, Index count, F32s* sums) HWY_ATTR {
      (lines.block_shift() == 4 ? multiply_lines<16> : multiply_lines<32>)(lines, first, count, job, sums);
    });
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

DotKernels integer_dot_kernels() { return {NYBBLE_KERNEL(order_token), NYBBLE_KERNEL(multiply_dots)}; }

}  // namespace nybble::cpu
#endif
