#include "nybble/names.h"
#include "nybble/tuning.h"

namespace nybble {

#define NYBBLE_NAMES(Enum, ...)                                 \
  template <>                                                   \
  NYBBLE_API std::span<const std::string_view> names<Enum>() {  \
    static constexpr std::string_view kNames[] = {__VA_ARGS__}; \
    return kNames;                                              \
  }

NYBBLE_NAMES(Device::Type, "cpu", "cuda")
NYBBLE_NAMES(Precision, "fp32", "tf32", "bf16", "bf16x3", "tf32x3", "bf16x6")
NYBBLE_NAMES(tuning::Origin, "forced", "tuned", "shipped", "model")

}  // namespace nybble
