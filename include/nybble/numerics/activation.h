// Activation functions on one float: `activate<A>(x)`, `activation_slope<A>(x)` and `exponential(x)`.
// Values are within 6 float32 ulps of max(|value|, 1/16), and slopes within 16. Each takes its limit at an infinity
// and keeps a NaN. Unlike the rest of numerics/, they may round differently from one device to another.
#pragma once

#include "nybble/numerics/bits.h"

namespace nybble {

enum class Activation : numerics::u8 {
  kIdentity,
  kRelu,
  kGelu,      ///< x Phi(x), with the normal distribution
  kGeluTanh,  ///< its approximation by tanh
  kSilu,
  kQuickGelu,  ///< x sigmoid(1.702 x)
  kSquaredRelu,
  kSigmoid
};

/// Calls `body.template operator()<activation>()`, as in `with_activation(a, [&]<Activation kA>() { ... })`.
template <int kFirst = 0, class Body>
NYBBLE_INLINE decltype(auto) with_activation(Activation activation, const Body& body) {
  constexpr auto kCandidate = static_cast<Activation>(kFirst);
  if constexpr (kCandidate != Activation::kSigmoid) {
    if (activation != kCandidate) {
      return with_activation<kFirst + 1>(activation, body);
    }
  }
  return body.template operator()<kCandidate>();
}

}  // namespace nybble

#if defined(__CUDACC__)
#define NYBBLE_REAL_FUNCTION __host__ __device__ __forceinline__
#elif defined(__HIP__)
#define NYBBLE_REAL_FUNCTION __attribute__((host, device, always_inline)) inline
#else
#define NYBBLE_REAL_FUNCTION __attribute__((always_inline)) inline
#endif

namespace nybble::numerics {

inline constexpr float kLog2E = 1.44269504F;
/// A minimax fit of 2^f on [0, 1], highest power first, with a relative error of 8.3e-8.
inline constexpr float kExp2Series[] = {0.00186715357F, 0.00901698042F, 0.0557999499F, 0.240164444F, 0.693151295F, 1};

using Real = float;

NYBBLE_REAL_FUNCTION float splat(float x) { return x; }
NYBBLE_REAL_FUNCTION float absolute(float x) { return magnitude(x); }
NYBBLE_REAL_FUNCTION float select(bool condition, float yes, float no) { return condition ? yes : no; }

// The two clamps keep a NaN.
#ifdef __CUDA_ARCH__
NYBBLE_REAL_FUNCTION float mul_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }

NYBBLE_REAL_FUNCTION float at_least(float x, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

NYBBLE_REAL_FUNCTION float at_most(float x, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(bound));
  return x;
}

NYBBLE_REAL_FUNCTION float quotient(float a, float b) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
}

NYBBLE_REAL_FUNCTION float exponential2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
NYBBLE_REAL_FUNCTION float mul_add(float a, float b, float c) { return a * b + c; }
NYBBLE_REAL_FUNCTION float at_least(float x, float bound) { return x < bound ? bound : x; }
NYBBLE_REAL_FUNCTION float at_most(float x, float bound) { return bound < x ? bound : x; }
NYBBLE_REAL_FUNCTION float quotient(float a, float b) { return a / b; }

NYBBLE_REAL_FUNCTION float exponential2(float x) {
  x = at_most(at_least(x, -127), 128);  // where `power_of_two` gives 0 and Inf
  int whole = static_cast<int>(is_nan(x) ? 0 : x);
  whole -= x < static_cast<float>(whole) ? 1 : 0;
  float series = 0;
  NYBBLE_UNROLL
  for (const float coefficient : kExp2Series) {
    series = mul_add(series, x - static_cast<float>(whole), coefficient);
  }
  return series * power_of_two(whole);
}
#endif

#include "nybble/numerics/activation_formulas.h"

}  // namespace nybble::numerics

#undef NYBBLE_REAL_FUNCTION
