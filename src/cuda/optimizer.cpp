#include "core/optimizer.h"

#include "cuda/kernels/training_arguments.h"
#include "cuda/queue.h"

namespace nybble::cuda {

// The entries travel as kernel arguments, so a step copies nothing to the device and waits for nothing.
void update_parameters(const Context& ctx, std::span<const UpdateEntry> entries, const UpdateRule& rule, bool is_adam) {
  const Queue queue(ctx);
  if (is_adam) {
    queue.refuse_capture("Adam, which counts its steps on the host,");
  }
  while (!entries.empty()) {
    const int count = static_cast<int>(std::min<Index>(std::ssize(entries), OptimizerConfig::kCapacity));
    OptimizerConfig::Arguments arguments{rule, count};
    Index blocks = 0;
    for (int i = 0; i < count; ++i) {
      arguments.entries[i] = entries[i];
      arguments.first_blocks[i] = static_cast<int>(blocks);
      blocks += ceil_div(entries[i].count, OptimizerConfig::kBlockElements);
    }
    queue.launch(OptimizerConfig{is_adam ? 1 : 0}, blocks, arguments);
    entries = entries.subspan(count);
  }
}

}  // namespace nybble::cuda
