// A user's cubin cannot run here, so it carries after its end the recipe for building its kernels for the host.
#pragma once

#include <string>
#include <string_view>

inline constexpr std::string_view kRecipeMark = "\x7F emulator's recipe \x7F";

enum class Step : char { kSource = 'S', kFolder = 'I', kDefine = 'D', kKernel = 'K' };

inline std::string step(Step kind, std::string_view text) {
  return std::string(1, static_cast<char>(kind)).append(text) + '\0';
}

inline std::string with_recipe(std::string cubin, std::string_view steps) {
  return cubin.append(kRecipeMark).append(steps) + '\0';
}
