#include "comm/signature.h"

#include "nybble/names.h"

namespace nybble {

template <>
NYBBLE_API std::span<const std::string_view> names<ReduceOp>() {
  static constexpr std::string_view kNames[] = {"sum", "avg", "max", "min"};
  return kNames;
}

template <>
NYBBLE_API std::span<const std::string_view> names<Algorithm>() {
  static constexpr std::string_view kNames[] = {"one_shot", "two_shot"};
  return kNames;
}

template <>
NYBBLE_API std::span<const std::string_view> names<GpuRoute>() {
  static constexpr std::string_view kNames[] = {"network", "peer", "switch"};
  return kNames;
}

namespace comm {
namespace {

template <class Enum>
std::uint8_t optional_code(std::optional<Enum> value) {
  return value ? static_cast<std::uint8_t>(*value) + 1 : 0;
}

std::uint32_t hash_of(const Scheme& scheme) {
  std::uint32_t hash = 0x811C9DC5U;
  const auto mix = [&](auto... fields) { ((hash = (hash ^ static_cast<std::uint32_t>(fields)) * 0x01000193U), ...); };
  mix(scheme.format, scheme.block.across, scheme.block.along, optional_code(scheme.scale_format), scheme.rule,
      scheme.global_scope, numerics::to_bits(scheme.scale_max), numerics::to_bits(scheme.amax_floor), scheme.rounding,
      scheme.hadamard, scheme.four_over_six);
  return hash == 0 ? 1 : hash;
}

std::string scheme_name(std::uint32_t hash) {
  for (const std::string_view name : scheme_names()) {
    if (hash_of(scheme(name)) == hash) {
      return std::string(name);
    }
  }
  return "scheme #" + std::to_string(hash);
}

std::string describe(const Signature& call) {
  std::ostringstream text;
  text << operation_name(call.operation);
  if (call.operation == Operation::kJoin || call.operation == Operation::kBarrier) {
    return text.str();
  }
  text << " of ";
  if (call.operation != Operation::kAllToAll) {
    text << call.count << " ";
  }
  text << (call.format != 0 ? name_of(static_cast<Format>(call.format - 1)) : name_of(call.dtype));
  const auto add = [&](bool present, const auto&... parts) {
    if (present) {
      (text << ... << parts);
    }
  };
  add(call.device != Device::Type::kCpu, " on a GPU");
  add(call.scheme != 0, " as ", scheme_name(call.scheme));
  add(call.op != ReduceOp::kSum, ", op ", name_of(call.op));
  add(call.accumulate != DType::kFloat32, ", accumulate ", call.accumulate);
  add(call.algorithm != 0, ", algorithm ", name_of(static_cast<Algorithm>(std::max(call.algorithm - 1, 0))));
  add(call.has_seed != 0, ", seed ", call.seed);
  add(call.operation == Operation::kBroadcast, ", root ", call.root);
  return text.str();
}

}  // namespace

const char* operation_name(Operation operation) {
  static constexpr const char* kNames[] = {"Communicator", "barrier",    "all_reduce", "reduce_scatter",
                                           "all_gather",   "all_to_all", "broadcast"};
  return kNames[static_cast<int>(operation)];
}

Signature signature_of(Operation operation, const TensorView& x, const CollectiveOptions& options) {
  return {.count = operation == Operation::kAllToAll ? 0 : x.count(),
          .seed = options.seed.value_or(0),
          .scheme = options.scheme ? hash_of(*options.scheme) : 0,
          .operation = operation,
          .dtype = x.dtype,
          .device = x.device.type,
          .op = options.op,
          .accumulate = options.accumulate,
          .format = optional_code(options.format),
          .algorithm = optional_code(options.algorithm),
          .has_seed = options.seed.has_value()};
}

void check_agreement(std::span<const Signature> signatures) {
  const auto holders = [&](const Signature& call) { return std::ranges::count(signatures, call); };
  if (holders(signatures[0]) == std::ssize(signatures)) {
    return;
  }
  const auto usual = std::ranges::max_element(signatures, {}, holders);
  const auto odd = std::ranges::find_if(signatures, [&](const Signature& call) { return call != *usual; });
  throw Disagreement("rank ", odd - signatures.begin(), " called ", describe(*odd), ", expected ", describe(*usual),
                     " as on rank ", usual - signatures.begin());
}

}  // namespace comm
}  // namespace nybble
