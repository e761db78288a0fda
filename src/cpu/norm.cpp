// Norms: the forward pass as a producer of tiles, and the backward pass a row at a time.
#include <cmath>

#include "core/fused.h"
#include "cpu/parallel.h"
#include "cpu/quantize/producer.h"
#include "cpu/row_sums.h"
#include "cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/norm.cpp"
#include <hwy/foreach_target.h>

#include "cpu/simd/pairs-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {
namespace {

using BFloat16s = hn::Vec<hn::ScalableTag<BFloat16>>;

struct Statistics {
  float mean;
  float factor;
};

/// A sum along a row, in parts that take turns so that none waits for its last addition.
class Total {
 public:
  HWY_INLINE Total() : resting_(pair_of(0)), latest_(pair_of(0)) {}

  HWY_INLINE void add(Pair x) { take(resting_ + x); }
  HWY_INLINE void add_product(Pair a, Pair b) { take(mul_add(a, b, resting_)); }

  /// One instruction where the processor multiplies bfloat16.
  HWY_INLINE void add_products(BFloat16s a, BFloat16s b) {
    F32s second = hn::Zero(kF32);
    const F32s first = hn::ReorderWidenMulAccumulate(kF32, a, b, resting_.low, second);
    const F32s sum = hn::RearrangeToOddPlusEven(first, second);
    resting_ = {resting_.high, latest_.low};
    latest_ = {latest_.high, sum};
  }

  [[nodiscard]] HWY_INLINE float value() const {
    const Pair both = resting_ + latest_;
    return hn::ReduceSum(kF32, hn::Add(both.low, both.high));
  }

 private:
  HWY_INLINE void take(Pair sum) {
    resting_ = latest_;
    latest_ = sum;
  }

  Pair resting_;
  Pair latest_;
};

struct Moments {
  float sum;
  float squares;
};

/// Leaves `sum` at 0 unless `kSums`.
template <bool kSums>
HWY_INLINE Moments moments_of(Row x, Index cols) {
  Total sum;
  Total squares;
  Index col = 0;
  for (const Index whole = all_bfloat16(x) ? cols / kPair * kPair : 0; col < whole; col += kPair) {
    const hn::ScalableTag<BFloat16> tag;
    const auto values = hn::LoadU(tag, x.at<BFloat16>(col));
    if constexpr (kSums) {
      sum.add_products(values, hn::BitCast(tag, hn::Set(kU16, numerics::to_bfloat16(1))));
    }
    squares.add_products(values, values);
  }
  for (; col < cols; col += kPair) {
    const Pair values = AnyPlace{col, cols - col}.load(x);
    if constexpr (kSums) {
      sum.add(values);
    }
    squares.add_product(values, values);
  }
  return {kSums ? sum.value() : 0, squares.value()};
}

HWY_NOINLINE float squares_about(float mean, Row x, Index cols) {
  Total total;
  for_each_pair(cols, all_bfloat16(x), [&](auto place) NYBBLE_LAMBDA {
    const Pair centered = place.inside(place.load(x) - pair_of(mean));
    total.add_product(centered, centered);
  });
  return total.value();
}

/// `offset + parameter` in float32, padded to whole pairs. Adding -0 changes nothing, not even a sign.
Tensor widened(const Context& ctx, const std::optional<TensorView>& parameter, Index cols, float offset) {
  Tensor out = ctx.empty({round_up(cols, kPair)}, DType::kFloat32);
  if (!parameter) {
    std::fill_n(out.as<float>(), out.count(), offset);
    return out;
  }
  const DefaultFloatMode mode;
  const Row row(matrix_of(*parameter), 0);
  for_each_pair(cols, false, [&, to = out.as<float>()](auto place) NYBBLE_LAMBDA {
    store_pair(place.load(row) + pair_of(offset), to + place.col);
  });
  return out;
}

Tensor multipliers_of(const Context& ctx, const Norm& norm, Index cols) {
  return widened(ctx, norm.weight, cols, !norm.weight || norm.zero_centered_gamma ? 1 : -0.0F);
}

/// Without `kShifted` there is neither a mean nor a bias.
template <bool kShifted>
class NormProducer final : public Producer {
 public:
  NormProducer(const Context& ctx, const Matrix& x, const Norm& norm, Statistics* statistics)
      : Producer({.cycles_per_element = 0.2, .least_rows = kRowsAtOnce, .reads_whole_rows = true, .cheap = true}),
        x_(x),
        kind_(norm.kind),
        eps_(norm.eps),
        weight_(multipliers_of(ctx, norm, x.cols)),
        bias_(kShifted ? widened(ctx, norm.bias, x.cols, -0.0F) : Tensor{}),
        statistics_(statistics) {}

  void start_rows(Index first, Index count) const override {
    const float divisor = norm_divisor(kind_, x_.cols);
    for (Index row = first; row < first + count; ++row) {
      const Row x(x_, row);
      const auto [sum, squares] =
          kind_ == NormKind::kLayer ? moments_of<true>(x, x_.cols) : moments_of<false>(x, x_.cols);
      const float mean = sum / divisor;
      // Taking the mean's share out afterwards loses a bit at most, unless that is the greater share.
      const bool cancels = mean != 0 && !(2 * mean * sum <= squares && numerics::is_finite(squares));
      const float spread = cancels ? squares_about(mean, x, x_.cols) : squares - mean * sum;
      statistics_[row] = {mean, 1 / std::sqrt(spread / divisor + eps_)};
    }
  }

  void fill(Region region, const Tiles& out, Region /*next*/) const override {
    Index row = 0;
    for (; row + kRowsAtOnce <= region.rows; row += kRowsAtOnce) {
      fill_rows<kRowsAtOnce>(region, row, out.left);
    }
    for (; row < region.rows; ++row) {
      fill_rows<1>(region, row, out.left);
    }
  }

  // Prefetches only hold up the loops here, which load from L2. The quantizer's cast works in L1, and hides them.
  [[nodiscard]] Lookahead lookahead(Region region) const override {
    return lookahead_at(x_, {region.row + region.rows, region.col});
  }

 private:
  /// These rows share each load of the parameters, which have several times the bytes of a row.
  static constexpr Index kRowsAtOnce = 4;

  template <Index kRows>
  void fill_rows(Region region, Index first, const Matrix& tile) const {
    const Matrix x = corner_of(x_, {region.row + first, region.col});
    const Matrix y = corner_of(tile, {first});
    const float* weight = weight_.as<float>() + region.col;
    const float* bias = kShifted ? bias_.as<float>() + region.col : nullptr;
    Statistics statistics[kRows];
    std::copy_n(statistics_ + region.row + first, kRows, statistics);
    for_each_pair(region.cols, all_bfloat16(x, y), [&](auto place) NYBBLE_LAMBDA {
      const Pair multipliers = load_pair(weight + place.col);
      const Pair shifts = kShifted ? load_pair(bias + place.col) : pair_of(0);
#pragma GCC unroll 4
      for (Index i = 0; i < kRows; ++i) {
        const Pair values = place.load(Row(x, i));
        const Pair factor = pair_of(statistics[i].factor);
        place.store(kShifted ? mul_add((values - pair_of(statistics[i].mean)) * factor, multipliers, shifts)
                             : values * factor * multipliers,
                    Row(y, i));
      }
    });
  }

  Matrix x_;
  NormKind kind_;
  float eps_;
  Tensor weight_;
  Tensor bias_;
  Statistics* statistics_;
};

void normalize(const Context& ctx, const Matrix& x, const Norm& norm, const TensorView& statistics,
               const Destination& destination) {
  if (norm.kind == NormKind::kLayer || norm.bias) {
    produce(ctx, NormProducer<true>(ctx, x, norm, statistics.as<Statistics>()), destination);
  } else {
    produce(ctx, NormProducer<false>(ctx, x, norm, statistics.as<Statistics>()), destination);
  }
}

/// With n the normalized row and g = dy weight, dx = factor (g - mean(g) - n mean(g n)).
class NormDerivative {
 public:
  NormDerivative(const Context& ctx, const NormBackwardInputs& in, const Norm& norm, const TensorView& out)
      : x_(matrix_of(in.x)),
        grad_(matrix_of(in.grad_output)),
        extra_(matrix_of(in.extra_grad_output.value_or(in.grad_output))),
        residual_(matrix_of(in.residual_grad.value_or(in.grad_output))),
        out_(matrix_of(out)),
        has_extra_(in.extra_grad_output.has_value()),
        has_residual_(in.residual_grad.has_value()),
        kind_(norm.kind),
        weight_(multipliers_of(ctx, norm, x_.cols)),
        statistics_(in.statistics.as<Statistics>()) {}

  /// Also adds the row's share of the parameters' gradients to each of the sums that is not null.
  void differentiate(Index row, float* weight_sums, float* bias_sums) const {
    const Index cols = x_.cols;
    const bool bfloat16 = all_bfloat16(x_, grad_, extra_, residual_, out_);
    const float* weight = weight_.as<float>();
    const Row x(x_, row);
    const Pair mean = pair_of(statistics_[row].mean);
    const Pair factor = pair_of(statistics_[row].factor);
    const auto normalized_at = [&](auto place) NYBBLE_LAMBDA { return place.inside((place.load(x) - mean) * factor); };
    const auto grad_at = [grad = Row(grad_, row), extra = Row(extra_, row), both = has_extra_](auto place)
                             NYBBLE_LAMBDA { return both ? place.load(grad) + place.load(extra) : place.load(grad); };

    Total total;
    Total projection;
    const Row next_x(x_, row + 1);
    for_each_pair(cols, bfloat16, [&](auto place) NYBBLE_LAMBDA {
      place.prefetch(next_x);
      const Pair normalized = normalized_at(place);
      const Pair grad = grad_at(place);
      const Pair scaled = grad * load_pair(weight + place.col);
      total.add(scaled);
      projection.add_product(scaled, normalized);
      if (weight_sums != nullptr) {
        store_pair(mul_add(grad, normalized, load_pair(weight_sums + place.col)), weight_sums + place.col);
      }
      if (bias_sums != nullptr) {
        store_pair(grad + load_pair(bias_sums + place.col), bias_sums + place.col);
      }
    });

    const float divisor = -norm_divisor(kind_, cols);
    const Pair shift = pair_of(kind_ == NormKind::kLayer ? total.value() / divisor : 0);
    const Pair along = pair_of(projection.value() / divisor);
    const Row next_grad(grad_, row + 1);
    const Row residual(residual_, row);
    const Row out(out_, row);
    for_each_pair(cols, bfloat16, [&, add_residual = has_residual_](auto place) NYBBLE_LAMBDA {
      place.prefetch(next_grad);
      const Pair dx =
          mul_add(grad_at(place), load_pair(weight + place.col), mul_add(normalized_at(place), along, shift));
      place.store(add_residual ? mul_add(dx, factor, place.load(residual)) : dx * factor, out);
    });
  }

 private:
  Matrix x_;
  Matrix grad_;
  Matrix extra_;
  Matrix residual_;
  Matrix out_;
  bool has_extra_;
  bool has_residual_;
  NormKind kind_;
  Tensor weight_;
  const Statistics* statistics_;
};

void differentiate(const Context& ctx, const NormBackwardInputs& inputs, const Norm& norm,
                   const NormGradients& gradients) {
  constexpr Index kBand = RowSums::kBandRows;
  const Index rows = inputs.x.shape[0];
  const Index cols = inputs.x.shape[1];
  const NormDerivative derivative(ctx, inputs, norm, gradients.input);
  const RowSums weight_sums(ctx, gradients.weight ? rows : 0, cols);
  const RowSums bias_sums(ctx, gradients.bias ? rows : 0, cols);
  parallel_for(threads_for(ctx, 0.4 * static_cast<double>(rows * cols)), ceil_div(rows, kBand), [&](Index band, int) {
    float* for_weight = gradients.weight ? weight_sums.start_band(band) : nullptr;
    float* for_bias = gradients.bias ? bias_sums.start_band(band) : nullptr;
    for (Index row = band * kBand; row < std::min(rows, (band + 1) * kBand); ++row) {
      derivative.differentiate(row, for_weight, for_bias);
    }
  });
  if (gradients.weight) {
    weight_sums.finish(*gradients.weight);
  }
  if (gradients.bias) {
    bias_sums.finish(*gradients.bias);
  }
}

}  // namespace
}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace nybble::cpu {

void apply_norm(const Context& ctx, const TensorView& x, const Norm& norm, const TensorView& statistics,
                const Destination& destination) {
  NYBBLE_KERNEL(normalize)(ctx, matrix_of(x), norm, statistics, destination);
}

void differentiate_norm(const Context& ctx, const NormBackwardInputs& inputs, const Norm& norm,
                        const NormGradients& gradients) {
  NYBBLE_KERNEL(differentiate)(ctx, inputs, norm, gradients);
}

}  // namespace nybble::cpu
#endif
