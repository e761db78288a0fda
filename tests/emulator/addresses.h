// Device memory is host memory under an address that the host cannot follow. So code that reads it on the host, or that
// hands the device a host's pointer, crashes as it would on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

/// Tests put the same bits on the addresses of PyTorch's tensors.
inline constexpr std::uintptr_t kDeviceTag = 0x7FDE'0000'0000'0000;

bool is_on_device(const void* address);

/// From a device's address to the host's, or the other way. Null stays null.
void* flipped(const void* address);

/// A kernel's argument as the device reads it: a copy in which each word that is an address is flipped.
class DeviceArgument {
 public:
  DeviceArgument(const void* value, std::size_t bytes);

  [[nodiscard]] const void* data() const { return words_.data(); }

 private:
  std::vector<std::uintptr_t> words_;
};
