#include "user_kernels/source_text.h"

#include <algorithm>
#include <map>
#include <set>

namespace nybble::jit {
namespace {

using Tokens = std::vector<std::string_view>;

bool is_digit(char c) { return '0' <= c && c <= '9'; }
bool is_word_character(char c) { return is_digit(c) || ('a' <= (c | 0x20) && (c | 0x20) <= 'z') || c == '_'; }

/// Words, quoted strings and single marks, as views into `text`. Comments are left out.
Tokens tokens_of(std::string_view text) {
  Tokens tokens;
  const auto after = [&](std::string_view end, std::size_t from) {
    return std::min(text.find(end, from), text.size() - end.size()) + end.size();
  };
  for (std::size_t at = 0; (at = text.find_first_not_of(" \t\r\n", at)) != text.npos;) {
    std::size_t end = at + 1;
    if (const std::string_view two = text.substr(at, 2); two == "//" || two == "/*") {
      at = after(two == "//" ? "\n" : "*/", at + 2);
      continue;
    }
    if (text[at] == '"') {
      for (; end < text.size() && text[end] != '"' && text[end] != '\n'; ++end) {
        end += text[end] == '\\' ? 1 : 0;
      }
      ++end;
    }
    while (is_word_character(text[at]) && end < text.size() && is_word_character(text[end])) {
      ++end;
    }
    tokens.push_back(text.substr(at, end - at));
    at = end;
  }
  return tokens;
}

/// The tokens of the body of every function that the modules define.
std::map<std::string_view, Tokens> functions_of(std::span<const std::string> ptx) {
  std::map<std::string_view, Tokens> functions;
  for (const std::string& module : ptx) {
    const Tokens tokens = tokens_of(module);
    std::string_view name;
    bool is_in_heading = false;
    int braces = 0;
    int brackets = 0;
    for (std::size_t i = 0; i < tokens.size(); ++i) {
      const std::string_view token = tokens[i];
      braces += token == "{" ? 1 : (token == "}" ? -1 : 0);
      brackets += token == "(" ? 1 : (token == ")" ? -1 : 0);
      if (braces > 0) {
        functions[name].push_back(token);
      } else if (i > 0 && tokens[i - 1] == "." && (token == "entry" || token == "func")) {
        is_in_heading = true;
      } else if (is_in_heading && brackets == 0 && is_identifier(token) && tokens[i - 1] != ".") {
        name = token;
        is_in_heading = false;
      } else if (token == "}" || token == ";") {
        name = {};
      }
    }
  }
  return functions;
}

}  // namespace

bool is_identifier(std::string_view text) {
  return !text.empty() && !is_digit(text[0]) && std::ranges::all_of(text, is_word_character);
}

bool is_kernel_name(std::string_view text) {
  int depth = 0;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const std::string_view marks = depth == 0 ? ":<" : ":<>, *&+-.";
    if (!is_word_character(text[i]) && marks.find(text[i]) == marks.npos) {
      return false;
    }
    depth += text[i] == '<' ? 1 : (text[i] == '>' ? -1 : 0);
    if (text[i] == '>' && depth == 0 && i + 1 != text.size()) {
      return false;
    }
  }
  return depth == 0 && !text.empty() && !is_digit(text[0]);
}

std::vector<std::string> plain_kernels(std::string_view source) {
  const Tokens tokens = tokens_of(source);
  std::vector<std::string> names;
  std::vector<bool> hides;  // for each open brace: all do but that of `extern "C"`
  bool is_template = false;
  bool is_kernel = false;
  int brackets = 0;
  for (std::size_t i = 1; i <= tokens.size(); ++i) {
    const std::string_view token = tokens[i - 1];
    const std::string_view next = i < tokens.size() ? tokens[i] : "";
    brackets += token == "(" ? 1 : (token == ")" ? -1 : 0);
    is_template = is_template || token == "template";
    is_kernel = is_kernel || token == "__global__";
    if (next == "{") {
      hides.push_back(token != "\"C\"");
    } else if (token == "}" && !hides.empty()) {
      hides.pop_back();
    }
    if (token == "{" || token == "}" || token == ";") {
      is_template = is_kernel = false;
    } else if (is_kernel && brackets == 0 && next == "(" && is_identifier(token) && !token.starts_with("__")) {
      if (!is_template && std::ranges::count(hides, true) == 0 && std::ranges::count(names, token) == 0) {
        names.emplace_back(token);
      }
      is_kernel = false;
    }
  }
  return names;
}

std::string bind_dynamic_shared(std::string source) {
  const std::string original = source;
  const Tokens tokens = tokens_of(original);
  const auto position = [&](std::string_view token) {
    return static_cast<std::size_t>(token.data() - original.data());
  };
  for (auto start = tokens.end(); start != tokens.begin();) {  // backwards, so that earlier positions stay right
    if (*--start != "extern") {
      continue;
    }
    const auto end =
        std::find_if(start, tokens.end(), [](std::string_view token) { return token == ";" || token == "{"; });
    const auto bracket = std::find(start, end, "[");
    if (end != tokens.end() && bracket != end && std::find(start, bracket, "__shared__") != bracket) {
      source.insert(position(*end), " = nybble::harness::DynamicShared{}");
      source.insert(position(*bracket), ")");
      source.insert(position(bracket[-1]), "(&");
      source.replace(position(*start), start->size(), "static");
    }
  }
  return source;
}

std::string poll_in_loops(std::string source) {
  const std::string original = source;
  const Tokens tokens = tokens_of(original);
  if (std::ranges::count(tokens, "volatile") == 0) {
    return source;
  }
  for (std::ptrdiff_t i = std::ssize(tokens) - 5; i >= 0; --i) {
    const bool declares = is_identifier(tokens[i + 2]) &&
                          (is_identifier(tokens[i + 3]) || (i + 6 < std::ssize(tokens) && tokens[i + 5] == "=" &&
                                                            tokens[i + 6] != "=" && is_identifier(tokens[i + 4])));
    if (tokens[i] == "while" && tokens[i + 1] == "(" && !declares) {
      source.insert(tokens[i + 2].data() - original.data(),
                    "__builtin_is_constant_evaluated() ? void() : __nanosleep(0), ");
    }
  }
  return source;
}

// A grid sync finds its counter through an environment register, and adds to it with release semantics. The register
// alone is not enough: unoptimised code reads it for `this_grid().thread_rank()` too.
bool syncs_grid(std::span<const std::string> ptx, const std::string& symbol) {
  if (std::ranges::none_of(ptx, [](const std::string& module) { return module.find("%envreg") != module.npos; })) {
    return false;
  }
  const std::map<std::string_view, Tokens> functions = functions_of(ptx);
  std::set<std::string_view> reached = {symbol};
  for (Tokens pending = {symbol}; !pending.empty();) {
    const auto found = functions.find(pending.back());
    pending.pop_back();
    for (const std::string_view token :
         found != functions.end() ? std::span(found->second) : std::span<const std::string_view>()) {
      if (reached.insert(token).second) {
        pending.push_back(token);
      }
    }
  }
  return reached.contains("envreg1") && reached.contains("atom") && reached.contains("release");
}

}  // namespace nybble::jit
