// NVLS: the switch adds up all GPUs' copies of a chunk, and hands the sum back to them all. A chip that lacks the
// instruction fails to compile this, which is how the host finds out.
#pragma once

#include "cuda/kernels/wire.h"

namespace nybble::cuda {

#if NYBBLE_SM
#define NYBBLE_LOAD_SUM(type)                                                                   \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0,%1,%2,%3}, [%4];"         \
               : "=r"(sum.words[0]), "=r"(sum.words[1]), "=r"(sum.words[2]), "=r"(sum.words[3]) \
               : "l"(address)                                                                   \
               : "memory")

template <SwitchConfig kConfig>
NYBBLE_DEVICE void sum_copies(u8* address, const SwitchConfig::Arguments& /*arguments*/) {
  Chunk sum;
  asm volatile("fence.proxy.alias;" : : : "memory");  // the copies were written at their own addresses
  if constexpr (kConfig.dtype == kFloat32) {
    NYBBLE_LOAD_SUM(".v4.f32");
  } else if constexpr (kConfig.dtype == kBFloat16) {
    NYBBLE_LOAD_SUM(".acc::f32.v4.bf16x2");
  } else if constexpr (kConfig.dtype == kFloat16) {
    NYBBLE_LOAD_SUM(".acc::f32.v4.f16x2");
  } else if constexpr (static_cast<Format>(kConfig.format) == Format::kE4M3) {
    NYBBLE_LOAD_SUM(".acc::f16.v4.e4m3x4");
  } else {
    NYBBLE_LOAD_SUM(".acc::f16.v4.e5m2x4");
  }
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1,%2,%3,%4};"
               :
               : "l"(address), "r"(sum.words[0]), "r"(sum.words[1]), "r"(sum.words[2]), "r"(sum.words[3])
               : "memory");
}
#undef NYBBLE_LOAD_SUM
#else
/// The model, for copies that lie side by side. The real order of the sum, and what overflow gives, are not documented.
template <SwitchConfig kConfig>
NYBBLE_DEVICE void sum_copies(u8* address, const SwitchConfig::Arguments& arguments) {
  constexpr WireConfig kWire{kConfig.dtype, 0, {kConfig.format}};
  constexpr int kCount = sizeof(Chunk) / element_bytes(kConfig.dtype);
  Run sums = {};
  for (int copy = 0; copy < arguments.ranks; ++copy) {
    Run terms;
    load_message<kWire>(address + copy * arguments.buffer_bytes, {}, 0, kCount, terms);
    for (int i = 0; i < kCount; ++i) {
      sums[i] = kConfig.dtype == kCodes ? to_float16(sums[i] + terms[i]) : sums[i] + terms[i];
    }
  }
  for (int copy = 0; copy < arguments.ranks; ++copy) {
    store_plain<kWire>(address + copy * arguments.buffer_bytes, 0, kCount, sums);
  }
}
#endif

template <SwitchConfig kConfig>
NYBBLE_DEVICE void switch_sum(const SwitchConfig::Arguments& arguments) {
  if (const i64 chunk = global_thread_index(); chunk < arguments.chunks) {
    sum_copies<kConfig>(static_cast<u8*>(arguments.multicast) + chunk * sizeof(Chunk), arguments);
  }
}

}  // namespace nybble::cuda
