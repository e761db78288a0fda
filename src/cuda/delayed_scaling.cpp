#include "core/backend.h"
#include "cuda/queue.h"

namespace nybble::cuda {
namespace {

template <int kCapacity>
void update_in_batches(const Queue& queue, std::span<const DelayedUpdate> updates, const DelayedScaling& settings) {
  typename DelayedConfig<kCapacity>::Arguments arguments{settings.history_length,
                                                         settings.algorithm == AmaxAlgorithm::kMax ? 1 : 0};
  while (!updates.empty()) {
    const std::size_t count = std::min<std::size_t>(updates.size(), kCapacity);
    for (std::size_t i = 0; i < count; ++i) {
      arguments.entries[i] = {updates[i].history.as<u32>(), updates[i].multiplier.as<float>(),
                              delayed_target(updates[i].format, settings)};
    }
    queue.launch(DelayedConfig<kCapacity>{}, static_cast<Index>(count), arguments, sizeof(u32));
    updates = updates.subspan(count);
  }
}

}  // namespace

void update_delayed_scales(const Context& ctx, std::span<const DelayedUpdate> updates, const DelayedScaling& settings) {
  const Queue queue(ctx);
  (updates.size() <= kFewEntries ? update_in_batches<kFewEntries> : update_in_batches<kManyEntries>)(queue, updates,
                                                                                                     settings);
}

}  // namespace nybble::cuda
