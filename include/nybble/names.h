// The spelling of every enumeration, shared by C++, Python and error messages.
#pragma once

#include <span>
#include <string_view>

#include "nybble/scheme.h"
#include "nybble/tensor.h"

namespace nybble {

/// The names of an enumeration's values, in order.
template <class Enum>
NYBBLE_API std::span<const std::string_view> names();

/// The position of `name` among `choices`, in any letter case. Throws ValueError, naming `argument`, if it is absent.
NYBBLE_API std::size_t find_name(std::string_view argument, std::string_view name,
                                 std::span<const std::string_view> choices);

template <class Enum>
std::string_view name_of(Enum value) {
  return names<Enum>()[static_cast<std::size_t>(value)];
}

template <class Enum>
Enum parse(std::string_view argument, std::string_view name) {
  return static_cast<Enum>(find_name(argument, name, names<Enum>()));
}

}  // namespace nybble
