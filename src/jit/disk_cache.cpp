#include "jit/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <iomanip>
#include <map>
#include <sstream>

#include "jit/system.h"

namespace nybble::jit {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kDigestLength = 16;
constexpr off_t kLargestEntry = off_t{256} << 20;
constexpr std::uintmax_t kDefaultLimit = std::uintmax_t{1} << 30;
constexpr std::string_view kPartial = "partial-";

std::uintmax_t size_limit() {
  const std::string text = setting("NYBBLE_CACHE_BYTES");
  std::uintmax_t limit = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), limit);
  return error == std::errc() && end == text.data() + text.size() ? limit : kDefaultLimit;
}

bool is_private(const struct stat& status) {
  return S_ISREG(status.st_mode) && status.st_uid == geteuid() && (status.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

/// Removes the entries that were used longest ago. The folder may hold other files, which stay.
void trim(const fs::path& folder) {
  std::multimap<std::pair<time_t, long>, std::pair<fs::path, off_t>> by_age;
  std::uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); !error && next != fs::directory_iterator(); next.increment(error)) {
    const std::string name = next->path().filename();
    const bool is_ours = (name.size() == kDigestLength && name.find_first_not_of("0123456789abcdef") == name.npos) ||
                         (name.size() == kPartial.size() + 6 && name.starts_with(kPartial));
    if (struct stat status = {}; is_ours && lstat(next->path().c_str(), &status) == 0 && is_private(status)) {
      by_age.insert({{status.st_mtim.tv_sec, status.st_mtim.tv_nsec}, {next->path(), status.st_size}});
      total += status.st_size;
    }
  }
  const std::uintmax_t limit = size_limit();
  for (auto oldest = by_age.begin(); total > limit; ++oldest) {
    unlink(oldest->second.first.c_str());
    total -= oldest->second.second;
  }
}

}  // namespace

std::string digest(std::string_view text) {
  std::ostringstream hex;
  hex << std::hex << std::setfill('0') << std::setw(kDigestLength) << std::hash<std::string_view>()(text);
  return hex.str();
}

fs::path cache_folder() {
  if (fs::path chosen = setting("NYBBLE_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  if (const fs::path caches = setting("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "nybble";
  }
  const fs::path home = setting("HOME");
  return home.empty() ? home : home / ".cache" / "nybble";
}

std::optional<std::string> load_cached(const std::string& key) {
  const fs::path folder = cache_folder();
  const fs::path path = folder / digest(key);
  // The checks are on the open file, so that nobody who can write to the folder can swap it after them.
  const int file = folder.empty() ? -1 : open(path.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (file < 0) {
    return std::nullopt;
  }
  std::string entry;
  if (struct stat status = {}; fstat(file, &status) == 0 && is_private(status) && status.st_size <= kLargestEntry) {
    entry.resize(status.st_size);
    entry.resize(std::max<ssize_t>(read(file, entry.data(), entry.size()), 0));
    futimens(file, nullptr);  // for `trim`
  }
  close(file);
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
  std::string partial = folder / (std::string(kPartial) + "XXXXXX");
  const int file = folder.empty() ? -1 : mkstemp(partial.data());
  if (file < 0) {
    return;
  }
  const std::string entry = key + '\0' + value + digest(value);
  const bool written = write(file, entry.data(), entry.size()) == std::ssize(entry);
  if (close(file) != 0 || !written || rename(partial.c_str(), (folder / digest(key)).c_str()) != 0) {
    unlink(partial.c_str());
  }
  trim(folder);
}

}  // namespace nybble::jit
