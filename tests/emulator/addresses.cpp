#include "addresses.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>

namespace {

constexpr int kAddressBits = 48;

/// Sizes and counts are far smaller than the addresses of the heap and the stack.
bool is_host_address(std::uintptr_t word) {
  const std::uintptr_t page = word - word % getpagesize();
  return word >> (kAddressBits - 2) != 0 && word >> kAddressBits == 0 &&
         msync(std::bit_cast<void*>(page), 1, MS_ASYNC) == 0;
}

}  // namespace

bool is_on_device(const void* address) {
  return (std::bit_cast<std::uintptr_t>(address) ^ kDeviceTag) >> kAddressBits == 0;
}

void* flipped(const void* address) {
  return address != nullptr ? std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(address) ^ kDeviceTag) : nullptr;
}

DeviceArgument::DeviceArgument(const void* value, std::size_t bytes) : words_(bytes / sizeof(std::uintptr_t) + 1) {
  std::memcpy(words_.data(), value, bytes);
  for (std::uintptr_t& word : words_) {
    word ^= is_on_device(std::bit_cast<void*>(word)) || is_host_address(word) ? kDeviceTag : 0;
  }
}
