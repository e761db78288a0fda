// A way to run a product: the name of a kernel and its parameters, as in "blocked,strip=192".
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/arithmetic.h"

namespace nybble {

struct Solution {
  std::string name;
  std::vector<std::pair<std::string, std::string>> parameters;

  static Solution parse(std::string_view text);
  [[nodiscard]] std::string text() const;

  /// Each throws ValueError, naming the parameter.
  void check_parameters(std::span<const std::string_view> known) const;
  [[nodiscard]] std::optional<std::string_view> find(std::string_view parameter) const;
  [[nodiscard]] std::optional<Index> number(std::string_view parameter, Index least, Index most) const;

  bool operator==(const Solution&) const = default;
};

}  // namespace nybble
