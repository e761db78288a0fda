#include "jit/program.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <set>

#include "jit/disk_cache.h"
#include "jit/system.h"

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;

/// With its length first, so that no two lists of fields read alike.
void append_field(std::string& record, std::string_view field) {
  record.append(std::to_string(field.size())).append(":").append(field).append("\n");
}

/// Nothing if `record` is not a list of fields.
std::optional<std::vector<std::string>> fields_of(std::string_view record) {
  std::vector<std::string> fields;
  while (!record.empty()) {
    std::size_t size = 0;
    record.remove_prefix(std::from_chars(record.begin(), record.end(), size).ptr - record.begin());
    if (record.size() < 2 || size > record.size() - 2) {
      return std::nullopt;
    }
    fields.emplace_back(record.substr(1, size));
    record.remove_prefix(size + 2);
  }
  return fields;
}

/// Finds includes by their text, whether or not a condition or a comment hides them: NVRTC cannot list what it read,
/// and such a list would miss a new file that shadows an old one.
class IncludeScanner {
 public:
  IncludeScanner(const Program& program, std::string& record) : program_(program), record_(record) {}

  /// False if a macro names an include.
  bool scan(std::string text, const fs::path& folder) {
    for (std::size_t at = 0; (at = text.find("\\\n", at)) != std::string::npos;) {
      text.erase(at, 2);
    }
    for (std::size_t at = 0; (at = text.find("include", at)) != std::string::npos;) {
      const std::size_t before = at == 0 ? std::string::npos : text.find_last_not_of(" \t", at - 1);
      at += std::strlen("include");
      if (before == std::string::npos || (text[before] != '#' && text[before] != '_')) {  // or __has_include
        continue;
      }
      at += text.compare(at, 5, "_next") == 0 ? 5 : 0;
      const std::size_t open = std::min(text.find_first_not_of(" \t(", at), text.size());
      if (text[open] == '"' || text[open] == '<') {
        const std::size_t close = text.find_first_of(text[open] == '"' ? "\"\n" : ">\n", open + 1);
        if (!follow(text.substr(open + 1, close - open - 1), folder)) {
          return false;
        }
      } else if (text[before] == '#') {
        return false;
      }
    }
    return true;
  }

 private:
  bool follow(const std::string& name, const fs::path& folder) {
    return visit(folder / name) && std::ranges::all_of(program_.include_dirs, [&](const std::string& root) {
             return visit(fs::path(root) / name);
           });
  }

  bool visit(const fs::path& path) {
    std::error_code error;
    if (!path.is_absolute() || !fs::is_regular_file(path, error)) {
      return true;
    }
    append_field(record_, path.native());
    if (!seen_.insert(fs::canonical(path, error)).second) {
      return true;
    }
    std::string text = read_file(path).value_or("");
    append_field(record_, digest(text));
    return scan(std::move(text), path.parent_path());
  }

  const Program& program_;
  std::string& record_;
  std::set<fs::path> seen_;
};

}  // namespace

std::string line_directive(int line, std::string_view path) {
  std::string directive = "#line " + std::to_string(line) + " \"";
  for (const char c : path) {
    const bool is_unsafe = static_cast<unsigned char>(c) < ' ' || c == '"';  // NVRTC copies a quote into PTX unescaped
    directive.append(c == '\\' ? "\\" : "").push_back(is_unsafe ? '_' : c);
  }
  return directive + "\"\n";
}

std::optional<std::string> fingerprint(const Program& program) {
  std::string record = std::string("nybble " NYBBLE_VERSION " ") + kEmbeddedHeaders.digest + "\n";
  record.append(program.debug ? "debug\n" : "").append(program.lineinfo ? "lineinfo\n" : "");
  for (const auto* list : {&program.preludes, &program.include_dirs, &program.flags}) {
    for (const std::string& item : *list) {
      append_field(record, item);
    }
    record += '\n';
  }
  append_field(record, program.path);
  append_field(record, program.source);
  IncludeScanner scanner(program, record);
  bool known = scanner.scan(program.source, {});
  for (const NamedText& header : program.headers) {
    append_field(record, header.name);
    append_field(record, header.text);
    known = known && scanner.scan(header.text, {});
  }
  return known ? std::optional(std::move(record)) : std::nullopt;
}

std::vector<std::string> cached(const std::function<std::optional<std::string>()>& make_key,
                                const std::function<std::vector<std::string>()>& build) {
  const std::optional<std::string> key = make_key();
  const std::optional<std::string> entry = key ? load_cached(*key) : std::nullopt;
  if (std::optional<std::vector<std::string>> stored = entry ? fields_of(*entry) : std::nullopt) {
    return *std::move(stored);
  }
  std::vector<std::string> fields = build();
  if (key && key == make_key()) {
    std::string record;
    for (const std::string& field : fields) {
      append_field(record, field);
    }
    store_cached(*key, record);
  }
  return fields;
}

}  // namespace nybble::jit
