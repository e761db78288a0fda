#include "jit/system.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "nybble/error.h"

namespace nybble::jit {

namespace fs = std::filesystem;

std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nybble never writes the environment
  return value != nullptr ? value : "";
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts;
  for (std::size_t start = 0; (start = text.find_first_not_of(separator, start)) != text.npos;) {
    start += parts.emplace_back(text.substr(start, text.find(separator, start) - start)).size();
  }
  return parts;
}

std::vector<const char*> c_strings(const std::vector<std::string>& words) {
  std::vector<const char*> pointers(words.size() + 1);
  for (std::size_t i = 0; i < words.size(); ++i) {
    pointers[i] = words[i].c_str();
  }
  return pointers;
}

std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  std::string content(error ? 0 : size, '\0');
  if (error || !std::ifstream(path, std::ios::binary).read(content.data(), std::ssize(content))) {
    return std::nullopt;
  }
  return content;
}

void write_file(const fs::path& path, std::string_view content) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (!(std::ofstream(path, std::ios::binary) << content).flush()) {
    throw DeviceError("cannot write ", path, ": set TMPDIR to a folder with room");
  }
}

std::string stamp_of(const fs::path& path) {
  std::error_code error;
  return fs::canonical(path, error).native() + " " + std::to_string(fs::file_size(path, error)) + " " +
         std::to_string(fs::last_write_time(path, error).time_since_epoch().count());
}

bool run_program(const std::vector<std::string>& words, const fs::path& log) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure =
      posix_spawn(&child, words[0].c_str(), &actions, nullptr, const_cast<char**>(c_strings(words).data()), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) {
    throw DeviceError("cannot run ", words[0], ": ", std::generic_category().message(failure));
  }
  int status = 0;  // stays 0 in a process that ignores SIGCHLD, where only the program's results can tell
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

ScratchFolder::ScratchFolder() : owner_(getpid()) {
  const std::string parent = setting("TMPDIR");
  std::string name = fs::absolute(parent.empty() ? "/tmp" : parent) / "nybble-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) {
    throw DeviceError("cannot make ", name, ": set TMPDIR to a folder that can be written");
  }
  path_ = name;
}

ScratchFolder::~ScratchFolder() {
  if (std::error_code error; getpid() == owner_) {
    fs::remove_all(path_, error);
  }
}

}  // namespace nybble::jit
