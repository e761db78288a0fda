// Files of lines, as people save them and as several processes add to them.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace nybble {

/// Calls `take(line, place)` for each line that is not blank, where `place` is "file, line 7". A ValueError from it
/// becomes a warning. Throws ValueError if the file cannot be read.
std::vector<std::string> for_each_line(const std::filesystem::path& path,
                                       const std::function<void(std::string_view, const std::string&)>& take);

/// Ends a last line that was cut off, and adds `line`, or nothing if it is empty. Creates the file if need be.
void append_line(const std::filesystem::path& path, std::string_view line);

/// Replaces the file with what `rewrite` gives, whole or not at all. Nobody appends meanwhile.
void rewrite_file(const std::filesystem::path& path, const std::function<std::string()>& rewrite);

}  // namespace nybble
