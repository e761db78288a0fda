// A few tokens times quantized weights, which are read once, in place. Lanes run along the sum: codes are decoded in
// registers, and block scales multiply the partial sum of each lane.
#include "cpu/gemm/job.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/gemm/dot.cpp"
#include <hwy/foreach_target.h>

#include "cpu/gemm/lines-inl.h"
#include "cpu/gemm/stage-inl.h"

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

/// For bytes where no instruction can look them up. It gives float32 in order, so one block must span a whole vector.
class Computed {
 public:
  static constexpr Index kVectors = 4;

  explicit Computed(Format format) : decode_(format), bias_factor_(hn::Set(kF32, decode_.bias_factor())) {}

  HWY_INLINE void operator()(U8s codes, U32s* out) const {
    F32s values[kVectors];
    decode_(hn::LowerHalf(kHalfU8, codes), values[0], values[1]);
    decode_(hn::UpperHalf(kHalfU8, codes), values[2], values[3]);
    for (Index i = 0; i < kVectors; ++i) {
      out[i] = hn::BitCast(kU32, hn::Mul(values[i], bias_factor_));
    }
  }

 private:
  VectorDecoder decode_;
  F32s bias_factor_;
};

/// How one vector of a line meets the tokens, which are `Token`s in the lookup's order.
template <class LookupType, class Token>
struct Step {
  using Lookup = LookupType;
  using Element = Token;
  static constexpr bool kIsDecoded = hwy::IsSame<Lookup, Decoded>();
  static constexpr bool kIsInOrder = hwy::IsSameEither<Lookup, Decoded, Computed>();
  static constexpr bool kWidens = !kIsInOrder && hwy::IsSame<Token, float>();
  static constexpr Index kVectors = Lookup::kVectors * (kWidens ? 2 : 1);
  static constexpr Index kElements = kVectors * kVectorBytes / static_cast<Index>(sizeof(Token));

  static constexpr std::array<u32, kElements> order() {
    std::array<u32, kElements> sources{};
    for (Index i = 0; i < kElements; ++i) {
      if constexpr (kIsInOrder) {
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
  const bool is_packed = w.q->is_packed();  // NOLINT(bugprone-unchecked-optional-access)
#if HWY_TARGET == HWY_AVX3_ZEN4
  if (family == Family::kBFloat16) {
    is_packed ? body(Step<NibbleLookup, BFloat16>()) : body(Step<ByteLookup, BFloat16>());
  } else {
    is_packed ? body(Step<NibbleLookup, float>()) : body(Step<ByteLookup, float>());
  }
#else
  static_cast<void>(family);
  is_packed ? body(Step<NibbleLookup, float>()) : body(Step<Computed, float>());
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

/// Of a token that is cut into parts, it takes the sum of the first `parts`, which is exact.
template <class S>
void order_token_for(const GemmInput& a, Index row, int parts, std::byte* out) {
  HWY_ALIGN float values[kMaxDecodeWidth];
  for (Index col = 0; col < a.depth; col += kMaxDecodeWidth) {
    const Region region{row, col, 1, std::min(kMaxDecodeWidth, a.depth - col)};
    const Index width = round_up(region.cols, 128);
    a.q ? decode_region(*a.q, region, a.in_values, values, width) : read_region(a.plain, region, values, width);
    for (Index i = 0; a.precision != Precision::kFloat32 && i < width; i += kLanes) {
      F32s sum = hn::Zero(kF32);
      for_each_part(hn::Load(kF32, values + i), a.precision, parts, [&](F32s part, int) NYBBLE_LAMBDA { sum += part; });
      hn::Store(sum, kF32, values + i);
    }
    for (Index step = 0; step < width; step += S::kElements) {
      reorder<S>(values + step, pointer_cast<typename S::Element>(out) + col + step);
    }
  }
}

void order_token(const GemmInput& a, Index row, const GemmInput& w, Family family, std::byte* tokens) {
  for (int part = 0; part < w.parts; ++part) {
    const int parts = std::min(a.parts, std::max(a.parts, w.parts) - part);  // those that `terms_of` pairs with this
    std::byte* out = tokens + (row * w.parts + part) * token_bytes(a.depth);
    with_step(w, family, [&]<class S>(S) HWY_ATTR { order_token_for<S>(a, row, parts, out); });
  }
}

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

void multiply_dots(const DotJob& job) {
  const Index stride = token_bytes(job.w.depth);
  with_step(job.w, job.family, [&]<class S>(S) HWY_ATTR {
    static constexpr std::array kKernels = {multiply_lines<S, 1>, multiply_lines<S, 2>, multiply_lines<S, 3>,
                                            multiply_lines<S, 4>};
    multiply_batches(job, [&](const Lines& lines, Index first, Index count, F32s* sums) HWY_ATTR {
      for (Index token = 0; token < job.token_count; token += kTokensPerPass) {
        kKernels[std::min(kTokensPerPass, job.token_count - token) - 1](
            lines, first, count, job.tokens + token * stride, stride, sums + token * kLanes);
      }
    });
  });
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

DotKernels float_dot_kernels() { return {NYBBLE_KERNEL(order_token), NYBBLE_KERNEL(multiply_dots)}; }

}  // namespace nybble::cpu
#endif
