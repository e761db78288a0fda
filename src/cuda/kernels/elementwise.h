// Operations that make one element of a contiguous result a thread, from an input of any strides.
#pragma once

#include "cuda/kernels/memory.h"

namespace nybble::cuda {

template <ElementwiseConfig kConfig>
NYBBLE_DEVICE u32 encode_element(float x, u32* failed) {
  constexpr auto kFormat = static_cast<Format>(kConfig.format);
  if constexpr (kFormat == Format::kE8M0) {
    return numerics::encode_e8m0(x, static_cast<ExponentRounding>(kConfig.variant), kConfig.saturate != 0);
  } else if constexpr (numerics::spec(kFormat).has_nan()) {
    return numerics::encode(numerics::spec(kFormat), x, kConfig.saturate != 0);
  } else {
    if (!numerics::is_finite(x)) {
      atomic_max(failed, 1);
    }
    return saturate_pair<kFormat>(x, 0);
  }
}

template <ElementwiseConfig kConfig>
NYBBLE_DEVICE void elementwise(const ElementwiseConfig::Arguments& arguments) {
  using Config = ElementwiseConfig;
  constexpr int kOperation = kConfig.operation;
  constexpr int kDType = kConfig.dtype;
  constexpr auto kFormat = static_cast<Format>(kConfig.format);
  const i64 index = global_thread_index();
  if (index >= arguments.count) {
    return;
  }
  if constexpr (kOperation == Config::kTransposeNibbles) {
    // `sizes` are matrices, rows and bytes of the result, and `strides[0]` is the source's bytes a row.
    const i64 byte = index % arguments.sizes[2];
    const i64 row = index / arguments.sizes[2] % arguments.sizes[1];
    const i64 matrix = index / arguments.sizes[2] / arguments.sizes[1];
    const u8* from =
        static_cast<const u8*>(arguments.x) + (matrix * arguments.source_rows + 2 * byte) * arguments.strides[0];
    const u32 high = 2 * byte + 1 < arguments.source_rows ? load_code<true>(from + arguments.strides[0], row) : 0;
    static_cast<u8*>(arguments.out)[index] = static_cast<u8>(load_code<true>(from, row) | high << 4);
    return;
  }
  i64 offset = 0;
  i64 rest = index;
  for (int i = arguments.rank - 1; i > 0; --i) {
    offset += rest % arguments.sizes[i] * arguments.strides[i];
    rest /= arguments.sizes[i];
  }
  const u8* from = static_cast<const u8*>(arguments.x) + (offset + rest * arguments.strides[0]) * element_bytes(kDType);
  const u32 bits = kDType == kCodes ? *from : load_bits<kDType>(from);

  if constexpr (kOperation == Config::kEncode) {
    static_cast<u8*>(arguments.out)[index] =
        static_cast<u8>(encode_element<kConfig>(widen<kDType>(bits), arguments.failed));
  } else if constexpr (kOperation == Config::kDecode) {
    if (bits >> numerics::spec(kFormat).bits() != 0) {
      atomic_max(arguments.failed, 1);
    }
    static_cast<float*>(arguments.out)[index] = numerics::decode(kFormat, bits);
  } else if constexpr (kOperation == Config::kGlobalMultiplier) {
    static_cast<float*>(arguments.out)[index] =
        numerics::apply_global(1, numerics::from_bits(bits), static_cast<GlobalForm>(kConfig.variant), arguments.range);
  } else if constexpr (kDType == kFloat32) {
    static_cast<u32*>(arguments.out)[index] = bits;
  } else if constexpr (kDType == kCodes) {
    static_cast<u8*>(arguments.out)[index] = static_cast<u8>(bits);
  } else {
    static_cast<u16*>(arguments.out)[index] = static_cast<u16>(bits);
  }
}

}  // namespace nybble::cuda
