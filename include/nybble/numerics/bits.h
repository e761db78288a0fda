// Float32 as bits, and the 16-bit types. Like all of numerics/, this includes no standard header, so that device
// compilers can read it, and has no data-dependent branch that would stop a loop over it from vectorising.
#pragma once

#ifdef __CUDACC__
#define NYBBLE_INLINE __host__ __device__ __forceinline__ constexpr
#define NYBBLE_UNROLL _Pragma("unroll")
#else
#define NYBBLE_INLINE __attribute__((always_inline)) constexpr
#define NYBBLE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace nybble::numerics {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

inline constexpr u32 kSignBit = 0x80000000U;
inline constexpr u32 kInfBits = 0x7F800000U;
inline constexpr u32 kNanBits = 0x7FC00000U;
inline constexpr u32 kMantissaMask = 0x007FFFFFU;
inline constexpr float kFloat32Max = 0x1.FFFFFEp127F;
inline constexpr float kBFloat16Max = 0x1.FEp127F;

template <class T>
NYBBLE_INLINE T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
NYBBLE_INLINE T larger(T a, T b) {
  return a < b ? b : a;
}

NYBBLE_INLINE u32 to_bits(float x) { return __builtin_bit_cast(u32, x); }
NYBBLE_INLINE float from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

/// As integers these order NaN > Inf > finite, so their maximum never loses a NaN.
NYBBLE_INLINE u32 magnitude_bits(float x) { return to_bits(x) & ~kSignBit; }
NYBBLE_INLINE float magnitude(float x) { return from_bits(magnitude_bits(x)); }
NYBBLE_INLINE bool is_finite(float x) { return magnitude_bits(x) < kInfBits; }
NYBBLE_INLINE bool is_nan(float x) { return magnitude_bits(x) > kInfBits; }

/// 2^exponent, for exponents from -126 to 127.
NYBBLE_INLINE float power_of_two(int exponent) { return from_bits(static_cast<u32>(exponent + 127) << 23); }

NYBBLE_INLINE float from_bfloat16(u16 bits) { return from_bits(u32{bits} << 16); }

/// Rounds to nearest, ties to even, and keeps subnormals.
NYBBLE_INLINE u16 to_bfloat16(float x) {
  const u32 bits = to_bits(x);
  return static_cast<u16>((is_nan(x) ? kNanBits : bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

}  // namespace nybble::numerics
