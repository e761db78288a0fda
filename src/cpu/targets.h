// Run-time dispatch on Highway's headers alone. A kernel file includes this before <hwy/foreach_target.h>.
#pragma once

#include <cstdint>
#include <type_traits>

// Each target costs build time, so only these are compiled, beside the compiler's own baseline.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3_ZEN4 | HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES | HWY_EMU128))
#define HWY_BROKEN_EMU128 0  // the miscompilation behind Highway's default was fixed in GCC 12.2
#define HWY_DISABLE_PCLMUL_AES

namespace nybble::cpu {

enum class Target : std::uint8_t { kAvx512Bf16, kAvx512, kAvx2, kBaseline };

Target active_target();

template <class Function>
Function* select_kernel(Function* baseline, std::type_identity_t<Function*> avx2,
                        std::type_identity_t<Function*> avx512, std::type_identity_t<Function*> avx512_bf16) {
  Function* const by_target[] = {avx512_bf16, avx512, avx2, baseline};
  // A target is absent if the compiler's baseline is above it.
  Function* chosen = by_target[static_cast<int>(active_target())];
  return chosen != nullptr ? chosen : baseline;
}

}  // namespace nybble::cpu

/// The address of the active target's copy of `function`.
#define NYBBLE_KERNEL(function)                                                                                      \
  ::nybble::cpu::select_kernel(&HWY_STATIC_DISPATCH(function), HWY_CHOOSE_AVX2(function), HWY_CHOOSE_AVX3(function), \
                               HWY_CHOOSE_AVX3_ZEN4(function))
