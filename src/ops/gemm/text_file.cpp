#include "ops/gemm/text_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>

#include "nybble/error.h"

namespace nybble {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kLargestFile = 64 << 20;
constexpr std::size_t kLongestLine = 16 << 10;

[[noreturn]] void fail(const char* action, const fs::path& path) {
  throw ValueError("cannot ", action, " ", path, ": ", std::generic_category().message(errno));
}

class File {
 public:
  File(const fs::path& path, int flags) : descriptor_(open(path.c_str(), flags | O_CLOEXEC, 0666)) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { close(descriptor_); }

  [[nodiscard]] int descriptor() const { return descriptor_; }
  [[nodiscard]] bool write_all(std::string_view text) const {
    for (ssize_t written = 0; !text.empty() && descriptor_ >= 0; text.remove_prefix(written)) {
      written = write(descriptor_, text.data(), text.size());
      if (written < 0) {
        return false;
      }
    }
    return descriptor_ >= 0;
  }

 private:
  int descriptor_;
};

/// On the folder, because a rewritten file is another file.
struct FolderLock : File {
  explicit FolderLock(const fs::path& file) : File(file.parent_path(), O_RDONLY) { flock(descriptor(), LOCK_EX); }
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock() { flock(descriptor(), LOCK_UN); }  // closing is not enough, if a forked child holds it too
};

fs::path resolved(const fs::path& path) {
  std::error_code error;
  const fs::path real = fs::weakly_canonical(fs::absolute(path, error), error);
  return error ? path : real;
}

std::string read_text(const fs::path& path) {
  const auto check_size = [&](std::size_t bytes) {
    if (bytes > kLargestFile) {
      throw ValueError("cannot read ", path, ": it is larger than ", kLargestFile >> 20, " MiB");
    }
  };
  const File file(path, O_RDONLY);
  if (struct stat status = {}; file.descriptor() >= 0 && fstat(file.descriptor(), &status) == 0) {
    check_size(status.st_size);
  }
  std::string text;
  std::array<char, 65536> buffer{};
  ssize_t count = file.descriptor() < 0 ? -1 : 1;
  while (count > 0 && (count = read(file.descriptor(), buffer.data(), buffer.size())) > 0) {
    check_size(text.size() + count);  // a pipe has no size
    text.append(buffer.data(), count);
  }
  if (count < 0) {
    fail("read", path);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw ValueError("cannot read ", path, ": it is UTF-16, expected UTF-8");
  }
  return text;
}

}  // namespace

std::vector<std::string> for_each_line(const fs::path& path,
                                       const std::function<void(std::string_view, const std::string&)>& take) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";  // on any line, since files get joined
  constexpr std::size_t kMostWarnings = 1000;
  const std::string text = read_text(path);
  std::vector<std::string> warnings;
  for (std::size_t start = 0, number = 1; start < text.size(); ++number) {
    const std::size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    std::string_view line = std::string_view(text).substr(start, end - start);
    start = end + (text.compare(end, 2, "\r\n") == 0 ? 2 : 1);
    line.remove_prefix(line.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
    if (line.find_first_not_of(" \t") == std::string_view::npos) {
      continue;
    }
    const std::string place = path.string() + ", line " + std::to_string(number);
    try {
      if (line.size() > kLongestLine) {
        throw ValueError("it is longer than ", kLongestLine, " bytes");
      }
      take(line, place);
    } catch (const Error& error) {
      warnings.push_back(place + " is skipped: " + error.what());
    }
    if (warnings.size() > kMostWarnings) {
      throw ValueError("cannot read ", path, ": over ", kMostWarnings, " lines are unusable. ", warnings[0]);
    }
  }
  return warnings;
}

void append_line(const fs::path& path, std::string_view line) {
  const FolderLock lock(resolved(path));
  const File file(path, O_RDWR | O_CREAT | O_APPEND);
  if (file.descriptor() < 0) {
    fail("write", path);
  }
  const off_t size = lseek(file.descriptor(), 0, SEEK_END);
  char last = '\n';
  const bool is_cut = size > 0 && pread(file.descriptor(), &last, 1, size - 1) == 1 && last != '\n';
  if (!line.empty() && !file.write_all(std::string(is_cut ? "\n" : "").append(line).append("\n"))) {
    const int cause = errno;
    [[maybe_unused]] const int undone = ftruncate(file.descriptor(), size);
    errno = cause;
    fail("write", path);
  }
}

void rewrite_file(const fs::path& given, const std::function<std::string()>& rewrite) {
  const fs::path path = resolved(given);
  const FolderLock lock(path);
  const std::string text = rewrite();
  const fs::path partial = path.string() + ".partial-" + std::to_string(getpid());
  const File file(partial, O_WRONLY | O_CREAT | O_EXCL);
  struct stat before = {};
  if (!file.write_all(text) || stat(path.c_str(), &before) != 0 || fchmod(file.descriptor(), before.st_mode) != 0 ||
      fsync(file.descriptor()) != 0 || rename(partial.c_str(), path.c_str()) != 0) {
    const int cause = errno;
    unlink(partial.c_str());
    errno = cause;
    fail("write", path);
  }
}

}  // namespace nybble
