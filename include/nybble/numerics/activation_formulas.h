// The maths of every activation, for one value or a vector of them. This file has no include guard: it is read inside
// a namespace that has defined `Real`, NYBBLE_REAL_FUNCTION, `splat`, `mul_add`, `absolute`, `at_least`, `at_most`,
// `select`, `quotient` and `exponential2`. (A template could not take on each CPU target's instruction set.)
// Include numerics/activation.h instead.

/// A function's value and its derivative. The compiler drops the work of whichever is not read.
struct Activated {
  Real value;
  Real slope;
};

/// e^x, to within 3 + |x| ulps. Results below 2^-126 may be 0.
NYBBLE_REAL_FUNCTION Real exponential(Real x) { return exponential2(x * splat(numerics::kLog2E)); }

/// 1 / (1 + `odds`). The slope is that of the sigmoid, s (1 - s), with no cancellation.
NYBBLE_REAL_FUNCTION Activated logistic(Real odds) {
  const Real value = quotient(splat(1), odds + splat(1));
  return {value, at_most(odds, numerics::kFloat32Max) * value * value};
}

/// x sigmoid(z), given t = -z log2(e) and x dz/dx. The clamps keep an infinite factor from meeting a zero.
NYBBLE_REAL_FUNCTION Activated self_gated(Real x, Real t, Real x_dz) {
  constexpr float kMax = numerics::kFloat32Max;
  const Real odds = exponential2(t);
  const Activated gate = logistic(odds);
  return {quotient(at_least(x, -kMax), odds + splat(1)),
          mul_add(at_most(at_least(x_dz, -kMax), kMax), gate.slope, gate.value)};
}

/// x sigmoid(alpha x).
NYBBLE_REAL_FUNCTION Activated swish(Real x, float alpha) {
  return self_gated(x, x * splat(-numerics::kLog2E * alpha), x * splat(alpha));
}

/// 0.5 x (1 + tanh(u)) is x sigmoid(2u).
NYBBLE_REAL_FUNCTION Activated gelu_tanh(Real x) {
  constexpr double kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
  constexpr double kCubic = 0.044715 * kLinear;
  constexpr double kToBase2 = -1.4426950408889634;
  const Real square = x * x;
  return self_gated(x, x * mul_add(square, splat(float{kToBase2 * kCubic}), splat(float{kToBase2 * kLinear})),
                    x * mul_add(square, splat(float{3 * kCubic}), splat(float{kLinear})));
}

NYBBLE_REAL_FUNCTION Activated gelu(Real x) {
  // A minimax fit of log2 of the normal distribution's tail, weighted by the error that it causes in the result.
  constexpr float kTail[] = {1.9181969e-05F, -8.46457187e-05F, -0.000397459109F, 0.00742538273F,
                             -0.0527612939F, -0.459117442F,    -1.15111554F,     -1.0F};
  constexpr float kLog2Peak = -1.32574806F;  // of the density
  const Real distance = at_most(absolute(x), 16);
  Real exponent = splat(-1.23360201e-06F);
  NYBBLE_UNROLL
  for (const float coefficient : kTail) {
    exponent = mul_add(exponent, distance, splat(coefficient));
  }
  const Real tail = exponential2(exponent);
  const Real density = exponential2(mul_add(x * x, splat(-0.5F * numerics::kLog2E), splat(kLog2Peak)));
  const Real left_slope = tail - distance * density;
  return {at_least(x, 0) - distance * tail, select(splat(0) < x, splat(1) - left_slope, left_slope)};
}

template <Activation kActivation>
NYBBLE_REAL_FUNCTION Activated activate_with_slope(Real x) {
  const Real positive = at_least(x, 0);
  if constexpr (kActivation == Activation::kIdentity) {
    return {x, splat(1)};
  } else if constexpr (kActivation == Activation::kRelu) {
    return {positive, select(splat(0) < x, splat(1), positive)};
  } else if constexpr (kActivation == Activation::kSquaredRelu) {
    return {positive * positive, positive + positive};
  } else if constexpr (kActivation == Activation::kGelu) {
    return gelu(x);
  } else if constexpr (kActivation == Activation::kGeluTanh) {
    return gelu_tanh(x);
  } else if constexpr (kActivation == Activation::kSigmoid) {
    return logistic(exponential2(x * splat(-numerics::kLog2E)));
  } else {
    return swish(x, kActivation == Activation::kSilu ? 1.0F : 1.702F);
  }
}

template <Activation kActivation>
NYBBLE_REAL_FUNCTION Real activate(Real x) {
  return activate_with_slope<kActivation>(x).value;
}

template <Activation kActivation>
NYBBLE_REAL_FUNCTION Real activation_slope(Real x) {
  return activate_with_slope<kActivation>(x).slope;
}

/// The two factors of gpt-oss's gate: `swish` of `x` capped at `limit`, and `x` clamped to +-`limit` plus `offset`.
NYBBLE_REAL_FUNCTION Activated capped_swish(Real x, float alpha, float limit) {
  const Activated capped = swish(at_most(x, limit), alpha);
  return {capped.value, select(splat(limit) < x, splat(0), capped.slope)};
}

NYBBLE_REAL_FUNCTION Activated clamped_linear(Real x, float offset, float limit) {
  const Real clamped = at_most(at_least(x, -limit), limit);
  const Real one_or_nan = at_most(at_least(x, 1), 1);
  return {clamped + splat(offset), select(splat(limit) < absolute(x), splat(0), one_or_nan)};
}
