#include "nybble/names.h"

#include <algorithm>
#include <cctype>
#include <string>

#include "nybble/delayed_scaling.h"
#include "nybble/norm.h"
#include "nybble/numerics/activation.h"
#include "nybble/tuning.h"

namespace nybble {

std::size_t find_name(std::string_view argument, std::string_view name, std::span<const std::string_view> choices) {
  const auto same_letter = [](unsigned char given, unsigned char known) { return std::tolower(given) == known; };
  std::string known;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    if (std::ranges::equal(name, choices[i], same_letter)) {
      return i;
    }
    known.append(i == 0 ? "" : ", ").append(choices[i]);
  }
  throw ValueError("unknown ", argument, " '", name, "', expected one of: ", known);
}

#define NYBBLE_NAMES(Enum, ...)                                 \
  template <>                                                   \
  NYBBLE_API std::span<const std::string_view> names<Enum>() {  \
    static constexpr std::string_view kNames[] = {__VA_ARGS__}; \
    return kNames;                                              \
  }

#define NYBBLE_FORMAT_NAME(Name, name, ...) name,

NYBBLE_NAMES(Activation, "identity", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "squared_relu", "sigmoid")
NYBBLE_NAMES(AmaxAlgorithm, "max", "most_recent")
NYBBLE_NAMES(Axis, "row", "column")
NYBBLE_NAMES(Device::Type, "cpu", "cuda")
NYBBLE_NAMES(DType, "float32", "bfloat16", "float16", "uint8")
NYBBLE_NAMES(ExponentRounding, "up", "down", "nearest")
NYBBLE_NAMES(Format, NYBBLE_FORMATS(NYBBLE_FORMAT_NAME))
NYBBLE_NAMES(FourOverSix, "off", "mae", "mse")
NYBBLE_NAMES(GlobalForm, "amax", "multiplier", "divisor")
NYBBLE_NAMES(GlobalScope, "none", "tensor", "row")
NYBBLE_NAMES(NarrowCores, "auto", "never", "regroup")
NYBBLE_NAMES(NormKind, "layer", "rms", "l2")
NYBBLE_NAMES(Precision, "fp32", "tf32", "bf16", "bf16x3", "tf32x3", "bf16x6")
NYBBLE_NAMES(Rounding, "nearest", "stochastic")
NYBBLE_NAMES(ScaleRule, "exact", "pow2", "up", "floor", "even", "nvfp4", "nvfp4_torchao")
NYBBLE_NAMES(tuning::Origin, "forced", "tuned", "shipped", "model")

}  // namespace nybble
