#include "jit/disk_cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <iomanip>
#include <sstream>

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 16;
constexpr off_t kLargestEntry = off_t{256} << 20;

std::string digest(std::string_view text) {
  std::ostringstream hex;
  hex << std::hex << std::setfill('0') << std::setw(kDigestLength) << std::hash<std::string_view>()(text);
  return hex.str();
}

fs::path from_environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nybble never writes the environment
  return value != nullptr ? value : "";
}

}  // namespace

fs::path cache_folder() {
  if (fs::path chosen = from_environment("NYBBLE_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  if (const fs::path caches = from_environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "nybble";
  }
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "nybble";
}

std::optional<std::string> load_cached(const std::string& key) {
  const fs::path folder = cache_folder();
  const fs::path path = folder / digest(key);
  struct stat status = {};
  if (folder.empty() || lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
      status.st_size > kLargestEntry) {
    return std::nullopt;
  }
  std::string entry(status.st_size, '\0');
  std::ifstream(path, std::ios::binary).read(entry.data(), status.st_size);
  if (entry.size() <= key.size() + kDigestLength || !entry.starts_with(key + '\0')) {
    return std::nullopt;
  }
  std::string value = entry.substr(key.size() + 1, entry.size() - key.size() - 1 - kDigestLength);
  return entry.ends_with(digest(value)) ? std::optional(std::move(value)) : std::nullopt;
}

void store_cached(const std::string& key, const std::string& value) {
  const fs::path folder = cache_folder();
  std::error_code error;
  if (fs::create_directories(folder, error)) {
    fs::permissions(folder, fs::perms::owner_all, error);
  }
  std::string partial = folder / "partial-XXXXXX";
  const int file = folder.empty() ? -1 : mkstemp(partial.data());
  if (file < 0) {
    return;
  }
  const std::string entry = key + '\0' + value + digest(value);
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || rename(partial.c_str(), (folder / digest(key)).c_str()) != 0) {
    unlink(partial.c_str());
  }
}

}  // namespace nybble::jit
