// What nybble throws. Each message names the operation, the argument, what came and what was expected.
#pragma once

#include <sstream>
#include <stdexcept>

#define NYBBLE_API __attribute__((visibility("default")))

namespace nybble {

class NYBBLE_API Error : public std::invalid_argument {
 public:
  /// The message is the parts, streamed one after another.
  template <class... Parts>
  explicit Error(const char* first, const Parts&... parts) : std::invalid_argument(join(first, parts...)) {}

 private:
  template <class... Parts>
  static std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }
};

/// An argument has a value, a name or a device that the operation does not take.
class NYBBLE_API ValueError : public Error {
 public:
  using Error::Error;
};

class NYBBLE_API ShapeError : public ValueError {
 public:
  using ValueError::ValueError;
};

/// A tensor has the wrong element type.
class NYBBLE_API TypeError : public Error {
 public:
  using Error::Error;
};

/// A device, its driver or one of its libraries is missing or has failed.
class NYBBLE_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace nybble
