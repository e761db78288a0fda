#include "core/relay.h"

#include "core/backend.h"
#include "cuda/driver.h"
#include "cuda/kernels/collective_arguments.h"
#include "cuda/queue.h"

namespace nybble::cuda {
namespace {

static_assert(kFrame == kThreads * kRun);

WireConfig config_of(const Wire& wire) {
  const Scheme* scheme = wire.scheme;
  if (scheme == nullptr) {
    return {static_cast<int>(wire.dtype), 0, {static_cast<int>(wire.format.value_or(Format{}))}};
  }
  return {static_cast<int>(wire.dtype),
          1,
          {.format = static_cast<int>(scheme->format),
           .scale_format = scheme->scale_format ? static_cast<int>(*scheme->scale_format) : kAbsent,
           .along_shift = shift_of(scheme->block.along),
           .global_form = wire.has_global() ? static_cast<int>(wire.global_form()) : kAbsent},
          scheme->hadamard ? 1 : 0};
}

WireLayout layout_of(const Wire& wire, Index count) {
  if (wire.scheme == nullptr) {
    return {};
  }
  return {wire.padded(count), wire.scales_offset(count), wire.global_offset(count),
          wire.scheme->two_level_rule().scale_max};
}

/// Many sources come only from a network, where all but this rank's own lie evenly in one buffer.
void list_sources(std::span<const std::byte* const> sources, RelayConfig::Arguments& arguments) {
  const auto address = [&](Index rank) { return std::bit_cast<i64>(sources[rank]); };
  if (std::ssize(sources) <= kListedRanks) {
    std::ranges::transform(sources, arguments.sources, [](auto* source) { return std::bit_cast<const u8*>(source); });
    return;
  }
  const Index clean = address(1) - address(0) == address(2) - address(1) ? 0 : 3;  // and so is the next
  arguments.stride = address(clean + 1) - address(clean);
  const i64 base = address(clean) - clean * arguments.stride;
  for (int rank = 0; rank < std::ssize(sources); ++rank) {
    arguments.odd_rank = address(rank) != base + rank * arguments.stride ? rank : arguments.odd_rank;
  }
  arguments.sources[0] = std::bit_cast<const u8*>(base);
  arguments.sources[1] = std::bit_cast<const u8*>(sources[arguments.odd_rank]);
}

}  // namespace

void relay(const Context& ctx, const Relay& work) {
  const Queue queue(ctx);
  if (work.is_copy()) {
    for (std::byte* out : {work.message, work.values}) {
      if (out != nullptr && out != work.sources[0]) {
        NYBBLE_CU(cuMemcpyDtoDAsync, out, work.sources[0], work.to.bytes(work.count), ctx.stream);
      }
    }
    return;
  }
  const Scheme scheme = work.to.scheme != nullptr ? *work.to.scheme : Scheme{};
  RelayConfig::Arguments arguments{.ranks = static_cast<int>(work.sources.size()),
                                   .op = static_cast<int>(work.reduction.op),
                                   .in_float16 = work.reduction.in_float16 ? 1 : 0,
                                   .count = work.count,
                                   .from = layout_of(work.from, work.count),
                                   .to = layout_of(work.to, work.count),
                                   .message = std::bit_cast<u8*>(work.message),
                                   .values = work.values,
                                   .measured = std::bit_cast<u32*>(work.measured),
                                   .amax = work.amax,
                                   .amax_floor = scheme.amax_floor,
                                   .largest_multiplier = largest_multiplier(scheme, work.source_dtype),
                                   .seed = work.seed,
                                   .first_frame = work.first_frame};
  list_sources(work.sources, arguments);
  const RelayConfig config{config_of(work.from),
                           config_of(work.to),
                           static_cast<int>(scheme.rule),
                           scheme.rounding == Rounding::kStochastic ? 1 : 0,
                           static_cast<int>(scheme.four_over_six),
                           work.measures_hadamard ? 1 : 0};
  queue.launch(config, ceil_div(work.count, kFrame), arguments, sizeof(u32));
}

}  // namespace nybble::cuda
