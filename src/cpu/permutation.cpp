// Both directions go token by token, so a token's own row crosses the memory bus once however many links it has.
#include "core/permutation.h"

#include <vector>

#include "cpu/parallel.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/permutation.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

/// Calls `body(row, index of its weight)` for each link of `token` that leads somewhere.
template <class Body>
HWY_INLINE void for_each_link(const RowExchange& job, Index token, const Body& body) {
  const Index slots = job.routes.slots;
  const bool reads_slots = job.weights != nullptr || job.dots != nullptr;
  for (const Link link : std::span(job.routes.links + token * slots, slots)) {
    if (link.slot < 0) {
      return;
    }
    if (link.row >= 0 && link.row < job.rows.rows && (link.slot < slots || !reads_slots)) {
      body(Index{link.row}, token * slots + link.slot);
    }
  }
}

bool streams_into(const Matrix& out) { return outgrows_cache(out) && out.cols * size_of(out.dtype) % kCacheLine == 0; }

HWY_INLINE void copy_row(const std::byte* from, Index bytes, std::byte* to, bool streaming) {
  const auto* x = pointer_cast<const u8>(from);
  u8* out = pointer_cast<u8>(to);
  Index i = 0;
  for (; i + kChunk <= bytes; i += kChunk) {
    store_bytes(hn::LoadU(kU8, x + i), out + i, streaming);
  }
  if (i < bytes) {
    hn::StoreN(hn::LoadN(kU8, x + i, bytes - i), kU8, out + i, bytes - i);
  }
}

/// Writes `x * weight`, and returns the product of `x` and `other`, which is 0 without `kDot`.
template <bool kDot, class T>
HWY_INLINE float scale_row(const T* x, Index cols, float weight, const T* other, T* out, bool streaming) {
  const F32s factor = hn::Set(kF32, weight);
  F32s sums[2] = {hn::Zero(kF32), hn::Zero(kF32)};
  Index col = 0;
  for (; col + 2 * kLanes <= cols; col += 2 * kLanes) {
    const F32s low = load_floats(x + col);
    const F32s high = load_floats(x + col + kLanes);
    store_pair(low * factor, high * factor, out + col, streaming);
    if constexpr (kDot) {
      sums[0] = hn::MulAdd(low, load_floats(other + col), sums[0]);
      sums[1] = hn::MulAdd(high, load_floats(other + col + kLanes), sums[1]);
    }
  }
  for (; col < cols; col += kLanes) {
    const F32s values = load_floats(x + col, cols - col);
    store_floats(values * factor, out + col, cols - col);
    if constexpr (kDot) {
      sums[0] = hn::MulAdd(values, load_floats(other + col, cols - col), sums[0]);
    }
  }
  return hn::ReduceSum(kF32, sums[0] + sums[1]);
}

void spread_tokens(const RowExchange& job, Index first, Index end, u8* reached) {
  const Index cols = job.tokens.cols;
  const bool streaming = streams_into(job.rows);
  if (job.dots != nullptr) {
    std::fill(job.dots + first * job.routes.slots, job.dots + end * job.routes.slots, 0.0F);
  }
  with_element_type(job.tokens.dtype, [&]<class T>(T*) HWY_ATTR {
    for (Index token = first; token < end; ++token) {
      const T* x = pointer_cast<const T>(job.tokens.at(token, 0));
      for_each_link(job, token, [&](Index row, Index at) HWY_ATTR {
        T* out = pointer_cast<T>(job.rows.at(row, 0));
        const float weight = job.weights != nullptr ? job.weights[at] : 1;
        if (job.dots != nullptr) {
          job.dots[at] =
              scale_row<true>(x, cols, weight, pointer_cast<const T>(job.dot_with.at(row, 0)), out, streaming);
        } else if (job.weights != nullptr) {
          scale_row<false>(x, cols, weight, x, out, streaming);
        } else {
          copy_row(job.tokens.at(token, 0), cols * Index{sizeof(T)}, job.rows.at(row, 0), streaming);
        }
        reached[row] = 1;
      });
    }
  });
}

struct Term {
  const std::byte* row;
  float weight;
};

/// `terms` is not empty.
template <class T>
HWY_INLINE void sum_terms(std::span<const Term> terms, Index cols, T* out, bool streaming) {
  constexpr Index kVectors = 4;
  const F32s nothing = hn::Set(kF32, -0.0F);  // unlike +0, it changes no value that is added to it
  Index col = 0;
  for (; col + kVectors * kLanes <= cols; col += kVectors * kLanes) {
    F32s sums[kVectors] = {nothing, nothing, nothing, nothing};
    for (const Term& term : terms) {
#pragma GCC unroll 4
      for (Index i = 0; i < kVectors; ++i) {
        sums[i] += load_floats(pointer_cast<const T>(term.row) + col + i * kLanes) * hn::Set(kF32, term.weight);
      }
    }
    store_pair(sums[0], sums[1], out + col, streaming);
    store_pair(sums[2], sums[3], out + col + 2 * kLanes, streaming);
  }
  for (; col < cols; col += kLanes) {
    F32s sum = nothing;
    for (const Term& term : terms) {
      sum += load_floats(pointer_cast<const T>(term.row) + col, cols - col) * hn::Set(kF32, term.weight);
    }
    store_floats(sum, out + col, cols - col);
  }
}

/// `scratch` has room for a Term for each slot.
void combine_tokens(const RowExchange& job, Index first, Index end, void* scratch) {
  auto* terms = static_cast<Term*>(scratch);
  const bool streaming = streams_into(job.tokens);
  const Index row_bytes = job.tokens.cols * size_of(job.tokens.dtype);
  for (Index token = first; token < end; ++token) {
    std::size_t count = 0;
    for_each_link(job, token, [&](Index row, Index at) {
      terms[count++] = {job.rows.at(row, 0), job.weights != nullptr ? job.weights[at] : 1};
    });
    std::byte* out = job.tokens.at(token, 0);
    if (count == 0) {
      std::memset(out, 0, row_bytes);
    } else if (count == 1 && job.weights == nullptr) {
      copy_row(terms[0].row, row_bytes, out, streaming);
    } else {
      with_element_type(job.tokens.dtype, [&]<class T>(T*) HWY_ATTR {
        sum_terms({terms, count}, job.tokens.cols, pointer_cast<T>(out), streaming);
      });
    }
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {
namespace {

constexpr Index kTokensAtOnce = 8;

int threads_to_move(const Context& ctx, const RowExchange& job) {
  const Index bytes = (job.tokens.rows + job.rows.rows) * (job.tokens.cols * size_of(job.tokens.dtype) + 256);
  return threads_for(ctx, 0.04 * static_cast<double>(bytes));
}

}  // namespace

void spread_rows(const Context& ctx, const RowExchange& exchange) {
  const Index tokens = exchange.routes.tokens;
  const Matrix& rows = exchange.rows;
  std::vector<std::uint8_t> reached(rows.rows);
  auto* kernel = NYBBLE_KERNEL(spread_tokens);
  parallel_for(threads_to_move(ctx, exchange), ceil_div(tokens, kTokensAtOnce), [&](Index index, int) {
    kernel(exchange, index * kTokensAtOnce, std::min((index + 1) * kTokensAtOnce, tokens), reached.data());
  });
  for (Index row = 0; row < rows.rows; ++row) {
    if (reached[row] == 0) {
      std::memset(rows.at(row, 0), 0, rows.cols * size_of(rows.dtype));
    }
  }
}

void combine_rows(const Context& ctx, const RowExchange& exchange) {
  const Index tokens = exchange.routes.tokens;
  const int threads = threads_to_move(ctx, exchange);
  const Scratch terms(ctx, threads, exchange.routes.slots * Index{sizeof(HWY_NAMESPACE::Term)});
  auto* kernel = NYBBLE_KERNEL(combine_tokens);
  parallel_for(threads, ceil_div(tokens, kTokensAtOnce), [&](Index index, int thread) {
    kernel(exchange, index * kTokensAtOnce, std::min((index + 1) * kTokensAtOnce, tokens), terms.of(thread));
  });
}

}  // namespace nybble::cpu
#endif
