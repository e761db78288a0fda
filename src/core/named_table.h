#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "nybble/names.h"

namespace nybble {

/// Values that users ask for by name.
template <class Value>
class NamedTable {
 public:
  NamedTable(std::initializer_list<std::pair<std::string_view, Value>> rows) {
    for (const auto& [name, value] : rows) {
      names_.push_back(name);
      values_.push_back(value);
    }
  }

  [[nodiscard]] const Value& find(std::string_view argument, std::string_view name) const {
    return values_[find_name(argument, name, names_)];
  }
  [[nodiscard]] const std::vector<std::string_view>& names() const { return names_; }

 private:
  std::vector<std::string_view> names_;
  std::vector<Value> values_;
};

}  // namespace nybble
