// The environment, files and child processes, as the compilers need them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace nybble::jit {

/// Empty if the environment variable is not set.
std::string setting(const char* name);

/// Leaves out empty parts.
std::vector<std::string> split(std::string_view text, char separator);

/// Pointers into `words`, and then null.
std::vector<const char*> c_strings(const std::vector<std::string>& words);

std::optional<std::string> read_file(const std::filesystem::path& path);
/// Makes its folders too. Throws DeviceError.
void write_file(const std::filesystem::path& path, std::string_view content);

/// The real path, size and time of an installed file, which change when it is replaced.
std::string stamp_of(const std::filesystem::path& path);

/// Runs a program, with no shell, and writes its output to `log`. True if it succeeds. Throws DeviceError if it cannot
/// start.
bool run_program(const std::vector<std::string>& words, const std::filesystem::path& log);

/// A private folder for temporary files, removed with this object.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
  int owner_;  ///< a forked child leaves the folder to its parent
};

}  // namespace nybble::jit
