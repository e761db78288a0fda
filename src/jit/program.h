// What the run-time compilers take, and how it is kept on disk.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "nybble/compile_error.h"

namespace nybble::jit {

struct Header {
  const char* name;
  const char* text;
};

/// The headers that the build puts into the library: see cmake/EmbedKernels.cmake.
struct EmbeddedHeaders {
  std::span<const Header> headers;
  const char* digest;
};
extern const EmbeddedHeaders kEmbeddedHeaders;

struct NamedText {
  std::string name;
  std::string text;
};

/// One translation unit. Includes are searched in the embedded headers, `headers` and `include_dirs`, in that order.
struct Program {
  std::string source;
  std::string path;                   ///< the file that `source` came from, if any, for messages and debuggers
  std::vector<std::string> preludes;  ///< embedded headers to read before the source
  std::vector<NamedText> headers;     ///< under relative names
  std::vector<std::string> include_dirs;
  std::vector<std::string> flags;  ///< more words for the compiler, such as -DNAME=1
  bool debug = false;              ///< no optimisation, and names for a debugger
  bool lineinfo = false;           ///< source lines for a profiler
};

/// `#line` and a newline. No character of `path` can end the directive.
std::string line_directive(int line, std::string_view path);

/// All that `program` depends on, apart from its compiler and target: every file that it could include too. Nothing if
/// that cannot be known, which is when a macro names an include.
std::optional<std::string> fingerprint(const Program& program);

/// What `build` returns, from the disk cache if it has been built under this key. No key means no caching. The key is
/// taken again afterwards, so that a file that changed during the build leaves no entry.
std::vector<std::string> cached(const std::function<std::optional<std::string>()>& make_key,
                                const std::function<std::vector<std::string>()>& build);

}  // namespace nybble::jit
