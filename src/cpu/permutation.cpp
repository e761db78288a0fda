// Rows are short and lie far apart, so each kernel prefetches the next one while it works on this one.
#include <vector>

#include "cpu/parallel.h"
#include "cpu/permute_jobs.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/permutation.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/stream-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE void copy_row(const std::byte* from, Index bytes, std::byte* to, bool streaming) {
  if (!streaming) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (Index i = 0; i < bytes; i += kChunk) {
    store_bytes(hn::LoadU(kU8, pointer_cast<const u8>(from + i)), to + i, true);
  }
}

template <class T>
HWY_INLINE Pair load_up_to(const T* x, Index count) {
  return count == kPair ? load_pair(x) : Pair{load_floats(x, count), load_floats(x + kLanes, count - kLanes)};
}

template <class T>
HWY_INLINE void prefetch_pair(const T* x) {
#pragma GCC unroll 2
  for (Index i = 0; i < kPair; i += kCacheLine / Index{sizeof(T)}) {
    hwy::Prefetch(x + i);
  }
}

/// Writes `x * weight`, and returns the product of `x` and `other`, which is 0 without `kDot`.
template <bool kDot, class T>
HWY_INLINE float scale_row(const T* x, Index cols, float weight, const T* other, const T* upcoming, T* out,
                           bool streaming) {
  Pair sums = pair_of(0);
  const auto step = [&](Index col, Index count) NYBBLE_LAMBDA {
    const Pair values = load_up_to(x + col, count);
    if constexpr (kDot) {
      sums = mul_add(values, load_up_to(other + col, count), sums);
    }
    return values * pair_of(weight);
  };
  Index col = 0;
  for (; col + kPair <= cols; col += kPair) {
    prefetch_pair(upcoming + col);
    stream_pair(step(col, kPair), out + col, streaming);
  }
  if (col < cols) {
    store_pair(step(col, cols - col), out + col, cols - col);
  }
  return hn::ReduceSum(kF32, sums.low + sums.high);
}

void spread_moves(const RowExchange& job, std::span<const Move> moves, bool streaming) {
  const Index cols = job.tokens.cols;
  const Index row_bytes = cols * size_of(job.tokens.dtype);
  for (const Move& move : moves) {
    std::byte* out = job.rows.at(move.row, 0);
    if (move.token == Move::kNoToken) {
      std::memset(out, 0, row_bytes);
    } else if (job.weights == nullptr && job.dots == nullptr) {
      copy_row(job.tokens.at(move.token, 0), row_bytes, out, streaming);
    } else {
      const Move next = &move == &moves.back() ? move : (&move)[1];
      with_element_type(job.tokens.dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
        const auto row = [](const Matrix& x, Index index) { return pointer_cast<const T>(x.at(index, 0)); };
        const T* x = row(job.tokens, move.token);
        if (job.dots == nullptr) {
          const T* upcoming = row(job.tokens, std::max<Index>(next.token, 0));
          scale_row<false>(x, cols, weight_of(job, move), x, upcoming, pointer_cast<T>(out), streaming);
          return;
        }
        job.dots[move.token * job.routes.slots + move.slot] =
            scale_row<true>(x, cols, weight_of(job, move), row(job.dot_with, move.row), row(job.dot_with, next.row),
                            pointer_cast<T>(out), streaming);
      });
    }
  }
}

template <class T>
HWY_INLINE void sum_terms(std::span<const Term> terms, std::span<const Term> upcoming, Index cols, T* out,
                          bool streaming) {
  const auto sum = [&](Index col, Index count) NYBBLE_LAMBDA {
    Pair sums = pair_of(-0.0F);  // unlike +0, it changes no value that is added to it
    for (const Term& term : terms) {
      sums = sums + load_up_to(pointer_cast<const T>(term.row) + col, count) * pair_of(term.weight);
    }
    return sums;
  };
  Index col = 0;
  for (; col + kPair <= cols; col += kPair) {
    for (const Term& term : upcoming) {
      prefetch_pair(pointer_cast<const T>(term.row) + col);
    }
    stream_pair(sum(col, kPair), out + col, streaming);
  }
  if (col < cols) {
    store_pair(sum(col, cols - col), out + col, cols - col);
  }
}

/// `scratch` has room for the terms of two tokens.
void combine_tokens(const RowExchange& job, Index first, Index end, Term* scratch) {
  const auto terms_of = [&](Index token) {
    Term* terms = scratch + token % 2 * job.routes.slots;
    std::size_t count = 0;
    if (token < job.routes.tokens) {
      for_each_move(job, token, [&](Move move) { terms[count++] = {job.rows.at(move.row, 0), weight_of(job, move)}; });
    }
    return std::span<const Term>(terms, count);
  };
  const bool streaming = streams_by_rows(job.tokens);
  const Index row_bytes = job.tokens.cols * size_of(job.tokens.dtype);
  std::span<const Term> upcoming = terms_of(first);
  for (Index token = first; token < end; ++token) {
    const std::span<const Term> terms = std::exchange(upcoming, terms_of(token + 1));
    std::byte* out = job.tokens.at(token, 0);
    if (terms.empty()) {
      std::memset(out, 0, row_bytes);
    } else if (terms.size() == 1 && job.weights == nullptr) {
      copy_row(terms[0].row, row_bytes, out, streaming);
    } else {
      with_element_type(job.tokens.dtype, [&]<class T>(T*) NYBBLE_LAMBDA {
        sum_terms(terms, upcoming, job.tokens.cols, pointer_cast<T>(out), streaming);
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

int threads_to_move(const Context& ctx, const RowExchange& job) {
  const Index bytes = (job.tokens.rows + job.rows.rows) * (job.tokens.cols * size_of(job.tokens.dtype) + 256);
  return threads_for(ctx, 0.04 * static_cast<double>(bytes));
}

/// Calls `body(first, end, thread)` on a few long runs of `count` items, which the caches' own prefetching favours.
template <class Body>
void for_each_run(int threads, Index count, const Body& body) {
  const Index runs = std::min<Index>(threads * std::clamp<Index>(count / (Index{1024} * threads), 1, 8), count);
  parallel_for(threads, runs,
               [&](Index run, int thread) { body(count * run / runs, count * (run + 1) / runs, thread); });
}

/// One move for each row. Streaming stores may go anywhere, so those moves are in the order of the tokens, each of
/// which is then read from memory once. Other stores are twice as fast in the order of the rows.
std::vector<Move> moves_of(const RowExchange& job, bool streaming) {
  std::vector<Move> by_row(job.rows.rows);
  std::vector<Move> by_token;
  by_token.reserve(streaming ? by_row.size() : 0);
  for (Index token = 0; token < job.routes.tokens; ++token) {
    for_each_move(job, token, [&](Move move) {
      by_row[move.row] = move;
      if (streaming) {
        by_token.push_back(move);
      }
    });
  }
  for (Index row = 0; row < job.rows.rows; ++row) {
    by_row[row].row = static_cast<std::int32_t>(row);
    if (streaming && by_row[row].token == Move::kNoToken) {
      by_token.push_back(by_row[row]);
    }
  }
  return std::move(streaming ? by_token : by_row);
}

}  // namespace

void spread_rows(const Context& ctx, const RowExchange& exchange) {
  const bool streaming = streams_by_rows(exchange.rows);
  const std::vector<Move> moves = moves_of(exchange, streaming);
  if (exchange.dots != nullptr) {
    std::fill_n(exchange.dots, exchange.routes.tokens * exchange.routes.slots, 0.0F);
  }
  auto* kernel = NYBBLE_KERNEL(spread_moves);
  for_each_run(threads_to_move(ctx, exchange), std::ssize(moves), [&](Index first, Index end, int) {
    kernel(exchange, std::span(moves).subspan(first, end - first), streaming);
  });
}

void combine_rows(const Context& ctx, const RowExchange& exchange) {
  const int threads = threads_to_move(ctx, exchange);
  const Scratch terms(ctx, threads, 2 * exchange.routes.slots * Index{sizeof(Term)});
  auto* kernel = NYBBLE_KERNEL(combine_tokens);
  for_each_run(threads, exchange.routes.tokens,
               [&](Index first, Index end, int thread) { kernel(exchange, first, end, terms.of<Term>(thread)); });
}

}  // namespace nybble::cpu
#endif
