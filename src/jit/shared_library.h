// Opens CUDA's libraries at run time.
#pragma once

#include <string>
#include <vector>

#include "nybble/error.h"

namespace nybble::jit {

void set_library_folders(std::vector<std::string> folders);
std::vector<std::string> library_folders();

/// Never closed, since its functions may be called until the process ends.
class SharedLibrary {
 public:
  /// Opens the first of `names` that the process has loaded, else that is in one of the folders, else that the system
  /// has. Throws DeviceError, ending in `advice`, if there is none. If NYBBLE_CUDA_LIBRARY is set, the one library that
  /// it names stands in for them all.
  SharedLibrary(const std::vector<std::string>& names, std::string advice);

  /// `stem.so.13` and `stem.so.12`: first the major version of the CUDA runtime that is loaded, which is PyTorch's.
  static std::vector<std::string> versions_of(const std::string& stem);

  /// Throws DeviceError if the library is too old to have it.
  template <class Function>
  void bind(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(find(name));
  }

  /// Known once a function is bound.
  [[nodiscard]] const std::string& path() const { return path_; }

 private:
  void* find(const char* name);

  void* handle_ = nullptr;
  std::string advice_;
  std::string path_;
};

}  // namespace nybble::jit
