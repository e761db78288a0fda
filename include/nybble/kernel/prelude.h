// What every source of `jit::compile` starts with.
#pragma once

#include "nybble/kernel/parameter.h"
#include "nybble/kernel/views.h"

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the toolkit's types.
struct __half;
struct __nv_bfloat16;

namespace nybble::jit {

template <class T>
NYBBLE_INLINE Element element_of() {
  if constexpr (requires { T::Codec::kFormat; }) {
    return element_of(T::Codec::kFormat);
  } else if constexpr (__is_enum(T)) {
    return element_of<__underlying_type(T)>();
  } else if constexpr (requires {
                         requires !__is_class(T);
                         T{} % 2;
                       }) {
    return integer_element(sizeof(T), static_cast<T>(-1) < T{1});
  } else {
    return Element::kOther;
  }
}

template <class T>
inline constexpr Element kElement = element_of<T>();
template <>
inline constexpr Element kElement<bool> = Element::kBool;
template <>
inline constexpr Element kElement<float> = Element::kFloat32;
template <>
inline constexpr Element kElement<double> = Element::kFloat64;
template <>
inline constexpr Element kElement<f16> = Element::kFloat16;
template <>
inline constexpr Element kElement<__half> = Element::kFloat16;
template <>
inline constexpr Element kElement<bf16> = Element::kBFloat16;
template <>
inline constexpr Element kElement<__nv_bfloat16> = Element::kBFloat16;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

template <class T, bool kIsConst = false>
struct Elements {
  static NYBBLE_INLINE Parameter of(Parameter::Kind kind, int rank, int bytes) {
    Parameter parameter{kind,     kElement<T>, static_cast<numerics::u8>(rank),
                        kIsConst, 1,           static_cast<numerics::u16>(bytes)};
    if constexpr (requires(T* elements) { elements[0]; }) {  // not void, nor incomplete
      parameter.alignment = alignof(T);
    }
    return parameter;
  }
};
template <class T>
struct Elements<const T> : Elements<T, true> {};
template <class T>
struct Elements<volatile T> : Elements<T> {};
template <class T>
struct Elements<const volatile T> : Elements<T, true> {};

template <class T>
inline constexpr Parameter kParameter = Elements<T>::of(Parameter::Kind::kValue, 0, sizeof(T));
template <class T>
inline constexpr Parameter kParameter<T*> = Elements<T>::of(Parameter::Kind::kPointer, 0, sizeof(T*));
template <class T, int kRank>
inline constexpr Parameter kParameter<View<T, kRank>> =
    Elements<T>::of(Parameter::Kind::kView, kRank, sizeof(View<T, kRank>));
template <>
inline constexpr Parameter kParameter<QuantizedView> =
    Elements<void>::of(Parameter::Kind::kQuantized, 0, sizeof(QuantizedView));

template <numerics::u64... kParameters>
struct Signature {};

template <class T>
inline constexpr numerics::u64 kParameterBits = __builtin_bit_cast(numerics::u64, kParameter<T>);

template <class... Parameters>
NYBBLE_INLINE Signature<kParameterBits<Parameters>...> signature_of(void (*)(Parameters...)) {
  return {};
}

#ifdef __CUDACC__
/// Its symbol spells out the signature.
template <class Parameters>
__device__ char spelled;
#endif

}  // namespace nybble::jit
