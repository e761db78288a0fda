#include "core/solution.h"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "nybble/names.h"

namespace nybble {

Solution Solution::parse(std::string_view text) {
  std::string compact;
  for (const unsigned char letter : text) {
    if (letter != ' ') {
      compact.push_back(static_cast<char>(std::tolower(letter)));
    }
  }
  std::istringstream pieces(compact);
  Solution solution;
  std::getline(pieces, solution.name, ',');
  for (std::string piece; std::getline(pieces, piece, ',');) {
    const std::size_t equals = piece.find('=');
    if (equals == std::string::npos || solution.find(piece.substr(0, equals))) {
      throw ValueError("solution '", text, "' has '", piece, "', expected a new parameter=value");
    }
    solution.parameters.emplace_back(piece.substr(0, equals), piece.substr(equals + 1));
  }
  return solution;
}

std::string Solution::text() const {
  std::string text = name;
  for (const auto& [parameter, value] : parameters) {
    text.append(",").append(parameter).append("=").append(value);
  }
  return text;
}

void Solution::check_parameters(std::span<const std::string_view> known) const {
  for (const auto& [parameter, value] : parameters) {
    find_name("parameter of a solution", parameter, known);
  }
}

std::optional<std::string_view> Solution::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, [](const auto& pair) -> auto& { return pair.first; });
  return found == parameters.end() ? std::nullopt : std::optional<std::string_view>(found->second);
}

std::optional<Index> Solution::number(std::string_view parameter, Index least, Index most) const {
  const std::optional<std::string_view> digits = find(parameter);
  if (!digits) {
    return std::nullopt;
  }
  Index value = 0;
  const auto [end, error] = std::from_chars(digits->begin(), digits->end(), value);
  if (error != std::errc() || end != digits->end() || value < least || value > most) {
    throw ValueError("solution '", name, "' has ", parameter, "=", *digits, ", expected ", least, " to ", most);
  }
  return value;
}

}  // namespace nybble
