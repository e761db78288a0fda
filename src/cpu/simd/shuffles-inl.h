// Constant tables for lookups and shuffles.
#if defined(NYBBLE_SHUFFLES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef NYBBLE_SHUFFLES_INL_H
#undef NYBBLE_SHUFFLES_INL_H
#else
#define NYBBLE_SHUFFLES_INL_H
#endif

#include <array>

#include "cpu/simd/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace nybble::cpu::HWY_NAMESPACE {

/// Whether one instruction moves 16-bit lanes, or bytes, anywhere in a vector.
inline constexpr bool kPermutesWords = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3;
inline constexpr bool kPermutesBytes = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

template <class T, Index kCount, class Entry>
constexpr std::array<T, kCount> table_of(Entry entry) {
  std::array<T, kCount> table{};
  for (Index i = 0; i < kCount; ++i) {
    table[i] = static_cast<T>(entry(i));
  }
  return table;
}

/// The first word of each 128-bit block, then the second of each, and so on.
HWY_INLINE U32s transpose_blocks(U32s words) {
  constexpr Index kBlocks = kLanes / 4;
  HWY_ALIGN static constexpr auto kOrder = table_of<u32, kLanes>([](Index i) { return i % kBlocks * 4 + i / kBlocks; });
  return kBlocks == 1 ? words : hn::TableLookupLanes(words, hn::SetTableIndices(kU32, kOrder.data()));
}

}  // namespace nybble::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
