// CUDA C++'s vector types, maths and intrinsics, for the host's compiler. Like NVRTC this reads no standard header,
// which would also take several times longer than the kernel.
#pragma once

using size_t = decltype(sizeof(0));
using ptrdiff_t = __PTRDIFF_TYPE__;

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t) noexcept;
extern "C" void* memset(void*, int, size_t) noexcept;

// clang-format off
#define NYBBLE_VECTORS(name, T)                                                \
  struct name##1 { T x; };                                                     \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
  struct name##3 { T x, y, z; };                                               \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
NYBBLE_VECTORS(char, signed char) NYBBLE_VECTORS(uchar, unsigned char)
NYBBLE_VECTORS(short, short) NYBBLE_VECTORS(ushort, unsigned short)
NYBBLE_VECTORS(int, int) NYBBLE_VECTORS(uint, unsigned)
NYBBLE_VECTORS(longlong, long long) NYBBLE_VECTORS(ulonglong, unsigned long long)
NYBBLE_VECTORS(float, float) NYBBLE_VECTORS(double, double)

#define NYBBLE_UNARY(name)                    \
  extern "C" double name(double) noexcept;    \
  extern "C" float name##f(float) noexcept;   \
  inline float name(float x) { return name##f(x); }
NYBBLE_UNARY(sqrt) NYBBLE_UNARY(cbrt) NYBBLE_UNARY(fabs) NYBBLE_UNARY(erf) NYBBLE_UNARY(erfc)
NYBBLE_UNARY(floor) NYBBLE_UNARY(ceil) NYBBLE_UNARY(trunc) NYBBLE_UNARY(rint) NYBBLE_UNARY(round) NYBBLE_UNARY(nearbyint)
NYBBLE_UNARY(exp) NYBBLE_UNARY(exp2) NYBBLE_UNARY(exp10) NYBBLE_UNARY(expm1) NYBBLE_UNARY(lgamma) NYBBLE_UNARY(tgamma)
NYBBLE_UNARY(log) NYBBLE_UNARY(log2) NYBBLE_UNARY(log10) NYBBLE_UNARY(log1p) NYBBLE_UNARY(logb)
NYBBLE_UNARY(sin) NYBBLE_UNARY(cos) NYBBLE_UNARY(tan) NYBBLE_UNARY(asin) NYBBLE_UNARY(acos) NYBBLE_UNARY(atan)
NYBBLE_UNARY(sinh) NYBBLE_UNARY(cosh) NYBBLE_UNARY(tanh) NYBBLE_UNARY(asinh) NYBBLE_UNARY(acosh) NYBBLE_UNARY(atanh)

#define NYBBLE_BINARY(name, Second, FloatSecond)              \
  extern "C" double name(double, Second) noexcept;            \
  extern "C" float name##f(float, FloatSecond) noexcept;      \
  inline float name(float a, FloatSecond b) { return name##f(a, b); }
NYBBLE_BINARY(fmin, double, float) NYBBLE_BINARY(fmax, double, float) NYBBLE_BINARY(fmod, double, float)
NYBBLE_BINARY(pow, double, float) NYBBLE_BINARY(atan2, double, float) NYBBLE_BINARY(hypot, double, float)
NYBBLE_BINARY(copysign, double, float) NYBBLE_BINARY(ldexp, int, int) NYBBLE_BINARY(frexp, int*, int*)
// clang-format on

#undef NYBBLE_VECTORS
#undef NYBBLE_UNARY
#undef NYBBLE_BINARY

                                                            extern "C" double fma(double, double, double) noexcept;
extern "C" float fmaf(float, float, float) noexcept;
inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline bool isnan(double x) { return __builtin_isnan(x); }
inline bool isinf(double x) { return __builtin_isinf(x); }
inline bool isfinite(double x) { return __builtin_isfinite(x); }
inline bool signbit(double x) { return __builtin_signbit(x); }
inline float abs(float x) { return fabsf(x); }
inline double abs(double x) { return fabs(x); }
inline int abs(int x) { return x < 0 ? -x : x; }
inline long long abs(long long x) { return x < 0 ? -x : x; }

// As in CUDA, both drop a NaN.
template <class A, class B>
  requires(!__is_class(A) && !__is_class(B))
auto min(A a, B b) {
  return b < a || a != a ? b : a;
}

template <class A, class B>
  requires(!__is_class(A) && !__is_class(B))
auto max(A a, B b) {
  return a < b || a != a ? b : a;
}

inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline int __float2int_rn(float x) {
  return isnan(x) ? 0 : static_cast<int>(fmin(fmax(rint(double{x}), -0x1p31), 0x1p31 - 1));
}

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned>(1ULL * a * b >> 32); }

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) {
    reversed |= (x >> bit & 1) << (31 - bit);
  }
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) {
    chosen |= static_cast<unsigned>((1ULL * high << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xFF) << 8 * i;
  }
  return chosen;
}

template <class T>
T __ldg(const T* address) {
  return *address;
}
