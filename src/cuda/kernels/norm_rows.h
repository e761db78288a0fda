// A norm's forward pass over whole rows. Only the first of its passes over a row reads memory; the others hit L1.
#pragma once

#include "cuda/kernels/sources.h"

namespace nybble::cuda {

/// The threads that share a row: part of a warp, or the whole block.
template <int kLanes, bool kWhole>
struct RowGroup {
  static_assert(kLanes <= kWarp || kLanes == kThreads);
  static constexpr int kPerBlock = kThreads / kLanes;

  static NYBBLE_DEVICE i64 index() { return block_index() * kPerBlock + thread_index() / kLanes; }
  static NYBBLE_DEVICE bool is_leader() { return thread_index() % kLanes == 0; }

  /// Calls `body(col)` for this thread's octets.
  template <class Body>
  static NYBBLE_DEVICE void for_each_octet(i64 cols, Body body) {
    NYBBLE_UNROLL_BY(kWhole ? 2 : 1)
    for (i64 col = thread_index() % kLanes * kOctet; col < cols; col += kLanes * kOctet) {
      body(col);
    }
  }

  /// Replaces each value by its sum over the group, with the same bits in every thread. The whole block must call it.
  template <int kCount>
  static NYBBLE_DEVICE void add_up(float (&values)[kCount]) {
    NYBBLE_UNROLL
    for (float& value : values) {
      NYBBLE_UNROLL
      for (int span = 1; span < numerics::smaller(kLanes, kWarp); span *= 2) {
        value += numerics::from_bits(shuffle(numerics::to_bits(value), (thread_index() % kWarp) ^ span));
      }
    }
    if constexpr (kLanes > kWarp) {
      add_warps(values);
    }
  }

 private:
  template <int kCount>
  static NYBBLE_DEVICE void add_warps(float (&values)[kCount]) {
    constexpr int kWarps = kThreads / kWarp;
    static_assert(kCount * kWarps * 4 <= kRowSlotBytes);
    auto* slots = reinterpret_cast<float*>(shared_memory());
    barrier();
    NYBBLE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (thread_index() % kWarp == 0) {
        slots[i * kWarps + thread_index() / kWarp] = values[i];
      }
      values[i] = 0;
    }
    barrier();
    NYBBLE_UNROLL
    for (int slot = 0; slot < kCount * kWarps; ++slot) {
      values[slot / kWarps] += slots[slot];
    }
  }
};

/// The sum of `term(x)` over a row.
template <NormRowsConfig kConfig, class Term>
NYBBLE_DEVICE float sum_over_row(const PlainView& x, i64 row, Term term) {
  constexpr bool kWhole = kConfig.aligned != 0;
  using Group = RowGroup<kConfig.lanes, kWhole>;
  float total[] = {0};
  Group::for_each_octet(x.cols, [&](i64 col) {
    const auto octet = Octet<kConfig.norm.x_dtype>::template load<kWhole>(x, row, col);
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      total[0] += kWhole || col + i < x.cols ? term(octet[i]) : 0;
    }
  });
  Group::add_up(total);
  return total[0];
}

template <NormRowsConfig kConfig>
NYBBLE_DEVICE void norm_rows(const NormRowsConfig::Arguments& arguments) {
  constexpr NormConfig kNorm = kConfig.norm;
  constexpr bool kWhole = kConfig.aligned != 0;
  using Group = RowGroup<kConfig.lanes, kWhole>;
  const NormArguments& in = arguments.norm;
  // A group past the last row repeats it and stores nothing, because sums need every thread.
  const bool active = Group::index() < in.x.rows;
  const i64 row = active ? Group::index() : in.x.rows - 1;

  const float mean = kNorm.centered != 0 ? sum_over_row<kConfig>(in.x, row, [](float x) { return x; }) / in.divisor : 0;
  const float squares = sum_over_row<kConfig>(in.x, row, [mean](float x) { return (x - mean) * (x - mean); });
  const Statistics statistics{mean, 1 / square_root(squares / in.divisor + in.eps)};
  if (active && Group::is_leader()) {
    reinterpret_cast<Statistics*>(in.statistics)[row] = statistics;
  }

  u32 amax = 0;
  Group::for_each_octet(active && (kConfig.stores != 0 || kConfig.measures != 0) ? in.x.cols : 0, [&](i64 col) {
    const NormSource<kNorm, kWhole> source(in, col);
    Floats values;
    source.compute(source.fetch(row, statistics), values);
    if constexpr (!kWhole) {
      clear_outside(values, col, in.x.cols);
    }
    const auto rounded = Octet<kConfig.out_dtype>::rounded(values);
    if constexpr (kConfig.stores != 0) {
      rounded.template store<kWhole>(arguments.out, row, col);
    }
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      amax = numerics::larger(amax, numerics::magnitude_bits(rounded[i]));
    }
  });
  if constexpr (kConfig.measures != 0) {
    amax = block_max(amax > numerics::kInfBits ? numerics::kNanBits : amax, reinterpret_cast<u32*>(shared_memory()));
    if (thread_index() == 0) {
      atomic_max(arguments.amax, amax);
    }
  }
}

}  // namespace nybble::cuda
