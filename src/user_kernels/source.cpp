#include "jit/system.h"
#include "user_kernels/build.h"

namespace nybble::jit {

Source Source::from_file(const std::filesystem::path& path) {
  std::optional<std::string> content = read_file(path);
  if (!content) {
    throw ValueError("jit.compile: cannot read ", path, ", expected a file");
  }
  return {*std::move(content), path};
}

Content content_of(const Source& source) {
  const std::string& content = source.content;
  if (content.starts_with("\xED\x43\x4E\x7F") || content.starts_with("BC\xC0\xDE")) {
    return Content::kLtoIr;
  }
  if (content.find('\0') < content.size() - 1) {
    return Content::kBinary;
  }
  for (const std::string& line : split(content, '\n')) {
    const std::string_view words =
        std::string_view(line).substr(std::min(line.find_first_not_of(" \t\r"), line.size()));
    if (!words.empty() && !words.starts_with("//")) {
      return words.starts_with(".version") ? Content::kPtx : Content::kSource;
    }
  }
  return Content::kSource;
}

Program program_of(const Source& source, const Options& options) {
  Program program{.source = source.content,
                  .path = source.path,
                  .preludes = {"nybble/kernel/prelude.h"},
                  .include_dirs = {options.include_dirs.begin(), options.include_dirs.end()},
                  .debug = options.debug,
                  .lineinfo = options.lineinfo};
  for (const auto& [name, value] : options.defines) {
    program.flags.push_back(std::string("-D").append(name).append("=").append(value));
  }
  if (options.debug) {
    program.flags.emplace_back("-DNYBBLE_DEBUG=1");
  }
  return program;
}

}  // namespace nybble::jit
