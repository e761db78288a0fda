// What a kernel's parameter takes. The compiler works this out, so that arguments are checked before a launch.
#pragma once

#include "nybble/numerics/format.h"

namespace nybble::jit {

/// The type of a number, or of an array's elements. The narrow ones are in the order of `Format`. Those that no array
/// library has are reached by `element_of` alone.
enum class Element : numerics::u8 {
  // clang-format off
  kOther, kBool, kInt8, kUInt8, kInt16, kUInt16, kInt32, kUInt32, kInt64, kUInt64,
  kFloat16, kBFloat16, kFloat32, kFloat64,
  kE4M3, kE5M2, kE4M3Fnuz, kE5M2Fnuz, kE4M3B15, kE2M3, kE3M2, kE2M1, kE8M0
  // clang-format on
};

NYBBLE_INLINE Element element_of(Format format) {
  return static_cast<Element>(static_cast<int>(Element::kE4M3) + static_cast<int>(format));
}

NYBBLE_INLINE Element integer_element(int bytes, bool is_signed) {
  const int doublings = bytes == 8 ? 3 : bytes / 2;
  return static_cast<Element>(static_cast<int>(Element::kInt8) + 2 * doublings + (is_signed ? 0 : 1));
}

/// Eight bytes, so that it can travel in a symbol's name.
struct Parameter {
  enum class Kind : numerics::u8 { kValue, kPointer, kView, kQuantized };

  Kind kind;
  Element element;
  numerics::u8 rank;        ///< of a view
  numerics::u8 is_const;    ///< whether the elements are
  numerics::u16 alignment;  ///< of the elements
  numerics::u16 bytes;      ///< of the parameter itself
};

}  // namespace nybble::jit
