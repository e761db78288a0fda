// A source computes eight columns of a norm or an activation, for any row: first `fetch`, and then `compute`.
#pragma once

#include "cuda/kernels/octets.h"
#include "nybble/numerics/activation.h"

namespace nybble::cuda {

struct alignas(8) Statistics {
  float mean;
  float factor;
};

template <NormConfig kConfig, bool kWhole>
class NormSource {
  using Input = Octet<kConfig.x_dtype>;
  using Weight = Octet<kConfig.weight_dtype>;
  using Bias = Octet<kConfig.bias_dtype>;

 public:
  struct Fetched {
    Input x;
    Statistics statistics;
  };

  static NYBBLE_DEVICE bool is_whole(const NormArguments& in, i64 col) {
    return Input::is_whole(in.x, col) && Weight::is_whole(in.weight, col) && Bias::is_whole(in.bias, col);
  }

  NYBBLE_DEVICE NormSource(const NormArguments& in, i64 col)
      : in_(in),
        col_(col),
        weight_(Weight::template load<kWhole>(in.weight, 0, col)),
        bias_(Bias::template load<kWhole>(in.bias, 0, col)) {}

  [[nodiscard]] NYBBLE_DEVICE Fetched fetch(i64 row, Statistics statistics) const {
    return {Input::template load<kWhole>(in_.x, row, col_), statistics};
  }
  [[nodiscard]] NYBBLE_DEVICE Fetched fetch(i64 row) const {
    return fetch(row, reinterpret_cast<const Statistics*>(in_.statistics)[row]);
  }

  static NYBBLE_DEVICE float normalized(const Fetched& in, int i) {
    return (kConfig.centered != 0 ? in.x[i] - in.statistics.mean : in.x[i]) * in.statistics.factor;
  }
  [[nodiscard]] NYBBLE_DEVICE float multiplier(int i) const {
    return kConfig.weight_dtype == kAbsent ? 1 : (kConfig.zero_centered_gamma != 0 ? weight_[i] + 1 : weight_[i]);
  }

  NYBBLE_DEVICE void compute(const Fetched& in, Floats& values) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      values[i] = kConfig.bias_dtype == kAbsent ? normalized(in, i) * multiplier(i)
                                                : numerics::mul_add(normalized(in, i), multiplier(i), bias_[i]);
    }
  }

 private:
  const NormArguments& in_;
  i64 col_;
  Weight weight_;
  Bias bias_;
};

template <ActivationConfig kConfig, bool kWhole>
class ActivationSource {
  static constexpr bool kGated = kConfig.gated != 0;
  static constexpr bool kBackward = kConfig.grad_dtype != kAbsent;
  using Input = Octet<kConfig.x_dtype>;
  using Linear = Octet<kGated ? kConfig.x_dtype : kAbsent>;
  using Gradient = Octet<kConfig.grad_dtype>;

 public:
  struct Fetched {
    Input a;
    Linear b;
    Gradient grad;
  };

  static NYBBLE_DEVICE bool is_whole(const ActivationArguments& in, i64 col) {
    col -= is_of_linear(in, col) ? in.split : 0;
    return Input::is_whole(in.a, col) && Linear::is_whole(in.b, col) && Gradient::is_whole(in.grad, col);
  }

  NYBBLE_DEVICE ActivationSource(const ActivationArguments& in, i64 col)
      : in_(in), of_linear_(is_of_linear(in, col)), col_(of_linear_ ? col - in.split : col) {}

  [[nodiscard]] NYBBLE_DEVICE Fetched fetch(i64 row) const {
    const bool reads_linear = !of_linear_ || kConfig.clamped != 0;
    return {Input::template load<kWhole>(in_.a, row, col_),
            reads_linear ? Linear::template load<kWhole>(in_.b, row, col_) : Linear{},
            Gradient::template load<kWhole>(in_.grad, row, col_)};
  }

  NYBBLE_DEVICE void compute(const Fetched& in, Floats& values) const {
    NYBBLE_UNROLL
    for (int i = 0; i < kOctet; ++i) {
      numerics::Activated gate = numerics::activate_with_slope<static_cast<Activation>(kConfig.activation)>(in.a[i]);
      numerics::Activated linear{kGated ? in.b[i] : 1, 1};
      if constexpr (kConfig.clamped != 0) {
        gate = numerics::capped_swish(in.a[i], in_.alpha, in_.limit);
        linear = numerics::clamped_linear(in.b[i], in_.linear_offset, in_.limit);
      }
      if constexpr (kBackward) {
        values[i] = of_linear_ ? in.grad[i] * gate.value * linear.slope : in.grad[i] * linear.value * gate.slope;
      } else {
        values[i] = gate.value * linear.value;
      }
    }
  }

 private:
  static NYBBLE_DEVICE bool is_of_linear(const ActivationArguments& in, i64 col) {
    return kGated && kBackward && col >= in.split;
  }

  const ActivationArguments& in_;
  bool of_linear_;  // whether these columns are the gradient of `b`
  i64 col_;
};

}  // namespace nybble::cuda
