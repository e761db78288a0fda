// A norm's backward pass. With n the normalized row and g = dy weight, dx = factor (g - mean(g) - n mean(g n)).
// Each thread keeps to its own columns of the band's sums, so those need neither barriers nor atomics.
#pragma once

#include "cuda/kernels/norm_rows.h"

namespace nybble::cuda {

template <>
inline constexpr int kResidentBlocks<NormBackwardConfig> = 3;

template <NormBackwardConfig kConfig>
class NormDerivative {
  static constexpr NormConfig kNorm = kConfig.norm;
  static constexpr bool kWhole = kConfig.aligned != 0;
  static constexpr int kSums = kConfig.sums_weight + kConfig.sums_bias;
  using Group = RowGroup<kConfig.lanes, kWhole>;
  using Sums = Octet<kFloat32>;

 public:
  NYBBLE_DEVICE explicit NormDerivative(const NormBackwardConfig::Arguments& arguments)
      : all_(arguments), in_(arguments.norm), padded_((in_.x.cols + kOctet - 1) / kOctet * kOctet) {}

  NYBBLE_DEVICE void run() const {
    const i64 first = Group::index() * all_.band_rows;
    const i64 rows = in_.x.rows;
    const PlainView in_memory{all_.sums + Group::index() * kSums * padded_, kSums, padded_, padded_, 1};
    PlainView sums = in_memory;
    if constexpr (kConfig.chip_sum_bytes != 0) {
      sums.data = shared_memory() + kRowSlotBytes + thread_index() / kConfig.lanes * kSums * padded_ * 4;
    }
    for_each_sum(first < rows, [&](int sum, i64 col) { Sums{}.store<true>(sums, sum, col); });
    for (i64 row = first; row < first + all_.band_rows; ++row) {
      differentiate(numerics::smaller(row, rows - 1), row < rows, sums);
    }
    for_each_sum(first < rows && kConfig.chip_sum_bytes != 0,
                 [&](int sum, i64 col) { Sums::load<true>(sums, sum, col).store<true>(in_memory, sum, col); });
  }

 private:
  struct Terms {
    Floats normalized;
    Floats grad;
    Floats scaled;
  };

  template <class Body>
  NYBBLE_DEVICE void for_each_sum(bool active, Body body) const {
    for (int sum = 0; active && sum < kSums; ++sum) {
      Group::for_each_octet(padded_, [&](i64 col) { body(sum, col); });
    }
  }

  [[nodiscard]] NYBBLE_DEVICE Terms terms_at(i64 row, i64 col, Statistics statistics) const {
    const NormSource<kNorm, kWhole> source(in_, col);
    const auto fetched = source.fetch(row, statistics);
    const auto grad = Octet<kConfig.grad_dtype>::template load<kWhole>(all_.grad, row, col);
    const auto extra = Octet<kConfig.extra_dtype>::template load<kWhole>(all_.extra, row, col);
    Terms terms;
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      terms.normalized[i] = kWhole || col + i < in_.x.cols ? source.normalized(fetched, i) : 0;
      terms.grad[i] = kConfig.extra_dtype == kAbsent ? grad[i] : grad[i] + extra[i];
      terms.scaled[i] = terms.grad[i] * source.multiplier(i);
    }
    return terms;
  }

  template <class Term>
  static NYBBLE_DEVICE void accumulate(const PlainView& sums, int sum, i64 col, Term term) {
    const Sums before = Sums::load<true>(sums, sum, col);
    Floats after;
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      after[i] = before[i] + term(i);
    }
    Sums::rounded(after).store<true>(sums, sum, col);
  }

  /// A group that is not `active` only takes part in the barriers.
  NYBBLE_DEVICE void differentiate(i64 row, bool active, const PlainView& sums) const {
    const i64 cols = active ? in_.x.cols : 0;
    const Statistics statistics{in_.statistics[2 * row], in_.statistics[2 * row + 1]};
    float totals[] = {0, 0};
    Group::for_each_octet(cols, [&](i64 col) {
      const Terms terms = terms_at(row, col, statistics);
      NYBBLE_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        totals[0] += terms.scaled[i];
        totals[1] = numerics::mul_add(terms.scaled[i], terms.normalized[i], totals[1]);
      }
    });
    Group::add_up(totals);
    const float shift = kNorm.centered != 0 ? -totals[0] / in_.divisor : 0;
    const float along = -totals[1] / in_.divisor;
    Group::for_each_octet(cols, [&](i64 col) {
      const Terms terms = terms_at(row, col, statistics);
      const auto residual = Octet<kConfig.residual_dtype>::template load<kWhole>(all_.residual, row, col);
      Floats dx;
      NYBBLE_UNROLL
      for (int i = 0; i < kOctet; ++i) {
        dx[i] = (terms.scaled[i] + numerics::mul_add(terms.normalized[i], along, shift)) * statistics.factor;
        dx[i] = kConfig.residual_dtype == kAbsent ? dx[i] : dx[i] + residual[i];
      }
      Octet<kConfig.out_dtype>::rounded(dx).template store<kWhole>(all_.out, row, col);
      if constexpr (kConfig.sums_weight != 0) {
        accumulate(sums, 0, col, [&](int i) { return terms.grad[i] * terms.normalized[i]; });
      }
      if constexpr (kConfig.sums_bias != 0) {
        accumulate(sums, kSums - 1, col, [&](int i) { return terms.grad[i]; });
      }
    });
  }

  const NormBackwardConfig::Arguments& all_;
  const NormArguments& in_;
  i64 padded_;
};

template <NormBackwardConfig kConfig>
NYBBLE_DEVICE void norm_backward(const NormBackwardConfig::Arguments& arguments) {
  NormDerivative<kConfig>(arguments).run();
}

}  // namespace nybble::cuda
