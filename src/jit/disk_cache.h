// Compiled code on disk, shared by processes. Whatever goes wrong with it costs only time.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace nybble::jit {

/// Sixteen hexadecimal digits.
std::string digest(std::string_view text);

/// NYBBLE_CACHE_DIR, or else `nybble` in the user's cache folder. Empty if there is neither.
std::filesystem::path cache_folder();

/// `key` must hold all that the value depends on. An entry repeats its key and ends in a checksum, so one that is
/// damaged, foreign or another user's is never returned.
std::optional<std::string> load_cached(const std::string& key);

/// Writes under another name and then renames, so that no reader sees half an entry. Then removes the least recently
/// used entries until the rest fit NYBBLE_CACHE_BYTES, by default 1 GiB.
void store_cached(const std::string& key, const std::string& value);

}  // namespace nybble::jit
