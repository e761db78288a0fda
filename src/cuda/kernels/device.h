// All that differs between targets: NVIDIA's, AMD's, and a host harness that defines NYBBLE_HOST_HARNESS and the
// first group of functions itself. Each instruction that only some chips have stands beside its model.
#pragma once

#include "cuda/kernels/arguments.h"

#if defined(__CUDACC__)
#define NYBBLE_DEVICE __device__ __forceinline__
#define NYBBLE_DEFINE_KERNEL(name, ...)                                                              \
  extern "C" __global__ void __launch_bounds__(nybble::cuda::kThreads,                               \
                                               nybble::cuda::kResidentBlocks<decltype(__VA_ARGS__)>) \
      nybble_##name(const __grid_constant__ decltype(__VA_ARGS__)::Arguments arguments) {            \
    nybble::cuda::name<__VA_ARGS__>(arguments);                                                      \
  }
#elif defined(__HIP__)
#define NYBBLE_DEVICE __attribute__((device, always_inline)) inline
#define NYBBLE_DEFINE_KERNEL(name, ...)                                                                          \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, nybble::cuda::kThreads))) void nybble_##name( \
      const decltype(__VA_ARGS__)::Arguments arguments) {                                                        \
    nybble::cuda::name<__VA_ARGS__>(arguments);                                                                  \
  }
#endif

/// Limits the unrolling of the next loop, where more would run out of registers.
#ifdef __CUDACC__
#define NYBBLE_PRAGMA(text) _Pragma(#text)
#define NYBBLE_UNROLL_BY(count) NYBBLE_PRAGMA(unroll(count))
#else
#define NYBBLE_UNROLL_BY(count)
#endif

#ifdef __CUDA_ARCH__
#define NYBBLE_SM __CUDA_ARCH__
#else
#define NYBBLE_SM 0
#endif

namespace nybble::cuda {

/// Blocks that must fit a multiprocessor at once. A quantizer's block loads and then computes, so it takes several to
/// keep memory busy.
template <class Config>
inline constexpr int kResidentBlocks = 1;
template <>
inline constexpr int kResidentBlocks<QuantizeConfig> = 4;

/// The widest load and store. Its address must be a multiple of 16.
struct alignas(16) Chunk {
  u32 words[4];
};

#if defined(__CUDACC__)
inline constexpr int kWarp = 32;
NYBBLE_DEVICE int thread_index() { return threadIdx.x; }
NYBBLE_DEVICE i64 block_index() { return blockIdx.x; }
NYBBLE_DEVICE void barrier() { __syncthreads(); }
/// The `value` of another lane. Every lane of the warp must call it.
NYBBLE_DEVICE u32 shuffle(u32 value, int lane) { return __shfl_sync(~0U, value, lane); }
NYBBLE_DEVICE void atomic_max(u32* target, u32 value) { atomicMax(target, value); }
NYBBLE_DEVICE void atomic_add(u64* target, u64 value) { atomicAdd(target, value); }
NYBBLE_DEVICE u8* shared_memory() {
  extern __shared__ Chunk dynamic_shared[];
  return reinterpret_cast<u8*>(dynamic_shared);
}
#elif defined(__HIP__)
inline constexpr int kWarp = 64;
NYBBLE_DEVICE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
NYBBLE_DEVICE i64 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
NYBBLE_DEVICE void barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}
NYBBLE_DEVICE u32 shuffle(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }
NYBBLE_DEVICE void atomic_max(u32* target, u32 value) { __atomic_fetch_max(target, value, __ATOMIC_RELAXED); }
NYBBLE_DEVICE void atomic_add(u64* target, u64 value) { __atomic_fetch_add(target, value, __ATOMIC_RELAXED); }
NYBBLE_DEVICE u8* shared_memory() {
  extern __attribute__((shared)) Chunk dynamic_shared[];
  return reinterpret_cast<u8*>(dynamic_shared);
}
#endif

NYBBLE_DEVICE i64 global_thread_index() { return block_index() * kThreads + thread_index(); }

/// The maximum over each aligned group of `kLanes` lanes, in all of them.
template <int kLanes>
NYBBLE_DEVICE u32 lanes_max(u32 value) {
  NYBBLE_UNROLL
  for (int span = 1; span < kLanes; span *= 2) {
    value = numerics::larger(value, shuffle(value, (thread_index() % kWarp) ^ span));
  }
  return value;
}

/// The maximum over the block, in every thread. `slot` is a word of shared memory.
NYBBLE_DEVICE u32 block_max(u32 value, u32* slot) {
  value = lanes_max<kWarp>(value);
  barrier();
  if (thread_index() == 0) {
    *slot = 0;
  }
  barrier();
  if (thread_index() % kWarp == 0) {
    atomic_max(slot, value);
  }
  barrier();
  return *slot;
}

NYBBLE_DEVICE float square_root(float x) {
#if NYBBLE_SM
  return __fsqrt_rn(x);
#else
  return __builtin_sqrtf(x);
#endif
}

NYBBLE_DEVICE float from_float16(u32 bits) {
#if NYBBLE_SM
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<u16>(bits)));
  return value;
#else
  return numerics::decode(numerics::float16_spec(), bits & 0xFFFFU);
#endif
}

/// Two values rounded to a 16-bit type, the first in the low half.
template <int kDType>
NYBBLE_DEVICE u32 round_pair(float low, float high) {
#if NYBBLE_SM
  u32 pair;
  if constexpr (kDType == kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  const auto round = [](float x) -> u32 {
    return kDType == kBFloat16 ? numerics::to_bfloat16(x) : numerics::encode(numerics::float16_spec(), x, false);
  };
  return round(low) | round(high) << 16;
#endif
}

/// The products of two pairs of bfloat16, subnormals included.
NYBBLE_DEVICE u32 multiply_pairs(u32 left, u32 right) {
#if NYBBLE_SM
  u32 products;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(left), "r"(right), "r"(0x80008000U));
  return products;
#else
  return round_pair<kBFloat16>(numerics::from_bfloat16(left) * numerics::from_bfloat16(right),
                               numerics::from_bfloat16(left >> 16) * numerics::from_bfloat16(right >> 16));
#endif
}

/// `numerics::saturate` of two values that are not NaN, one code a byte, the first low.
template <Format kFormat>
NYBBLE_DEVICE u32 saturate_pair(float low, float high) {
#if NYBBLE_SM >= 890
  if constexpr (kFormat == Format::kE4M3 || kFormat == Format::kE5M2) {
    u16 pair;
    if constexpr (kFormat == Format::kE4M3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }
#endif
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM103_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL)
  if constexpr (kFormat == Format::kE2M1) {
    u32 pair;
    asm("{ .reg .b8 t; cvt.rn.satfinite.e2m1x2.f32 t, %1, %2; cvt.u32.u8 %0, t; }" : "=r"(pair) : "f"(high), "f"(low));
    return (pair | pair << 4) & 0x0F0FU;
  }
#endif
  if constexpr (kFormat == Format::kE4M3B15) {
    return numerics::saturate_e4m3b15(low) | numerics::saturate_e4m3b15(high) << 8;
  }
  return numerics::saturate(numerics::spec(kFormat), low) | numerics::saturate(numerics::spec(kFormat), high) << 8;
}

/// `numerics::decode` of the two low bytes of `pair`.
template <Format kFormat>
NYBBLE_DEVICE void decode_pair(u32 pair, float& low, float& high) {
#if NYBBLE_SM >= 890
  if constexpr (kFormat == Format::kE4M3) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<u16>(pair)));
    low = from_float16(halves);
    high = from_float16(halves >> 16);
    return;
  }
#endif
  constexpr numerics::FormatSpec f = numerics::spec(kFormat);
  if constexpr (f.specials == (f.exponent_bits == 5 ? numerics::Specials::kIeee : numerics::Specials::kNone)) {
    // With its fields moved to where float16 has them, a code is off by a power of two, subnormals included.
    const u32 codes = (pair & 0xFFU) | (pair & 0xFF00U) << 8;
    const u32 signs = codes & (f.sign_bit() * 0x10001U);
    const u32 halves = (codes & ((f.sign_bit() - 1) * 0x10001U)) << (10 - f.mantissa_bits) | signs << (16 - f.bits());
    low = from_float16(halves) * numerics::power_of_two(15 - f.bias);
    high = from_float16(halves >> 16) * numerics::power_of_two(15 - f.bias);
  } else {
    low = numerics::decode(f, pair & 0xFFU);
    high = numerics::decode(f, (pair >> 8) & 0xFFU);
  }
}

/// sums += a * b, for a 16x16 by 16x8 bfloat16 product spread over 32 lanes. With g = lane / 4 and t = lane % 4,
/// a[i] is row g + 8 (i % 2) at depth 2t + 8 (i / 2), b[i] is column g at depth 2t + 8i, and sums[i] is row
/// g + 8 (i / 2), column 2t + i % 2.
NYBBLE_DEVICE void multiply_fragments(const u32 (&a)[4], const u32 (&b)[2], float (&sums)[4]) {
#if NYBBLE_SM
  // Volatile, so that it is never moved into a branch that only some lanes take.
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  const u32 registers[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
#ifdef NYBBLE_HOST_HARNESS
  const auto fetch = post_to_warp(registers, 6);
#else
  const auto fetch = [&](int lane, int index) { return shuffle(registers[index], lane); };
#endif
  const int lane = thread_index() % kWarp;
  for (int i = 0; i < 4; ++i) {
    for (int word = 0; word < 8; ++word) {
      const u32 left = fetch(lane / 4 * 4 + word % 4, i / 2 + word / 4 * 2);
      const u32 right = fetch(lane / 32 * 32 + (2 * (lane % 4) + i % 2) * 4 + word % 4, 4 + word / 4);
      sums[i] += numerics::from_bfloat16(left) * numerics::from_bfloat16(right);
      sums[i] += numerics::from_bfloat16(left >> 16) * numerics::from_bfloat16(right >> 16);
    }
  }
#endif
}

}  // namespace nybble::cuda
