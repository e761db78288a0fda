// C++ to a loaded library, by the machine's compiler: CXX, or else c++.
#pragma once

#include <memory>

#include "jit/program.h"

namespace nybble::jit {

class ScratchFolder;

/// Stays loaded while a copy of it lives.
class NYBBLE_API HostLibrary {
 public:
  /// Compiles for the active CPU target, or takes that from the disk cache. Floating-point operations keep their order
  /// and rounding. The code has the C library, but no exceptions and no C++ run-time library. `linked` are more
  /// translation units, which share all of `program` but its source and path.
  /// Throws CompileError, or DeviceError if there is no compiler.
  explicit HostLibrary(const Program& program, const std::vector<NamedText>& linked = {});

  /// A symbol that is `extern "C"` and has default visibility, as NYBBLE_EXPORT makes it. Throws CompileError.
  template <class T>
  [[nodiscard]] T* symbol(const char* name) const {
    return reinterpret_cast<T*>(find(name));
  }

  [[nodiscard]] const std::string& log() const { return log_; }

 private:
  [[nodiscard]] void* find(const char* name) const;

  std::shared_ptr<ScratchFolder> files_;  ///< kept for debuggers and profilers
  std::shared_ptr<void> handle_;
  std::string log_;
};

}  // namespace nybble::jit
